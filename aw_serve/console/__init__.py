"""The HTTP API and the web pages. A replica imports none of it."""
