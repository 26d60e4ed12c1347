"""The streams, the consumer and dead letters."""
