"""Leases, queues, journals, histories and results, in Redis or in an embedded stand-in. Nothing here is public."""

__all__: list[str] = []
