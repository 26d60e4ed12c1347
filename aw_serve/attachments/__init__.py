"""Stores attachments' bytes: in the ledger if they came in the request, and otherwise in NATS's object store."""
