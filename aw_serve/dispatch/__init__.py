"""Takes a request from its arrival to its answer. `rules/` decides each step, and the modules here perform it."""
