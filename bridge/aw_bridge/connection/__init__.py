"""The connection to NATS, and the only user of nats-py."""
