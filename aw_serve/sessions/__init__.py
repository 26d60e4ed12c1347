"""Leases, journals and indexes, over the ledger. It knows nothing of NATS."""
