"""Turns any JSON Schema into one that providers take. Arguments and replies are still checked against the original."""
