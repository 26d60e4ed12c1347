"""Chat Completions, spoken directly: most servers have it, and each has its own dialect."""
