"""The client with which programs call agents."""
