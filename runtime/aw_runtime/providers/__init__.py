"""Clients for model providers. These are slow to import, so they are imported only when an agent needs one."""
