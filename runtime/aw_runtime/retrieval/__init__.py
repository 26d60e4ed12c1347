"""Finds the passages and facts that match a message. Imported only for agents that have some."""
