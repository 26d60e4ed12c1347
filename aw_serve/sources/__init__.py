"""Where work comes from. Each source gives the handler a `Dispatch`, with the `Work` by which to answer it."""
