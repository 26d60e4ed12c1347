"""Rewrites any JSON Schema as one that providers accept.

Arguments and replies are still checked against the original.
"""
