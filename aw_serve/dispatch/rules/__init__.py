"""What becomes of a dispatch, as functions from values to values. Nothing here does I/O or reads a clock.

A `now` is in loop time, and a `wall_now` in seconds since the epoch.
"""
