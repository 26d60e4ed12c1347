"""Leases, journals and indexes, over the ledger. This package knows nothing of NATS."""
