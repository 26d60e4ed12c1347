"""Real models. Slow to import, so imported only when an agent needs one."""
