"""The HTTP API and the web pages. A replica never imports this package."""
