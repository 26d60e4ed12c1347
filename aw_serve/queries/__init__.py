"""What the commands, the API and the pages read."""
