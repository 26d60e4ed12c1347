"""Events, state and the planner. This package has no I/O, clock or random source."""
