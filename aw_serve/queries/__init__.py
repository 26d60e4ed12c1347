"""Read models for the commands, the API and the pages."""
