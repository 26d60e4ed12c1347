"""A request's path, one way: identify, schedule, admit, decide, execute, settle."""
