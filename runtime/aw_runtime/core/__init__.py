"""Events, state and the planner. It has no I/O, clock or random source."""
