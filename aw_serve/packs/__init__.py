"""Loads agent files and their code."""
