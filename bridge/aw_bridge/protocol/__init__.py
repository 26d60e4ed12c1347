"""The wire protocol: messages as bytes and as types, with no I/O."""
