"""Messages as bytes and types. It does no I/O."""
