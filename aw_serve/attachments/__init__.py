"""Where the bytes of attachments are: in the ledger if they came in the request, and else in NATS."""
