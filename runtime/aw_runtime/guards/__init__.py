"""Redaction, and the stock guardrails. Imported only for agents that have some."""
