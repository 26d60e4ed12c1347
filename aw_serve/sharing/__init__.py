"""Shares a replica's slots, and the fleet's, among sessions and tenants. `Sharing` and `Place` are the interface."""
