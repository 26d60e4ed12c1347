"""The web pages. Each works without its script, except the playground."""
