"""What the NATS streams keep of sessions and users: dead letters, results and audit records."""
