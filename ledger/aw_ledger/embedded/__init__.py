"""A stand-in for Redis inside the process, so that a replica with no Redis runs the same Lua scripts."""
