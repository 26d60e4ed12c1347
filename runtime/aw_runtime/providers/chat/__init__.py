"""Our own client for Chat Completions. Most servers offer that API, each in its own dialect."""
