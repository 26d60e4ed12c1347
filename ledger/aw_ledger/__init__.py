"""Claims, leases, journals, histories and results, in Redis or in memory. Nothing here is public."""

__all__: list[str] = []
