"""Performs the planner's actions: model calls, hooks and tools."""
