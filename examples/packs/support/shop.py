"""Stands in for your order system."""

from dataclasses import dataclass, field


@dataclass
class Shop:
    totals: dict[str, float] = field(default_factory=lambda: {"A-1001": 120, "A-1002": 15, "A-1003": 1450})
    refunds: dict[str, tuple[str, float, str | None]] = field(default_factory=dict)
    addresses: dict[str, str] = field(default_factory=dict)
    returns: dict[str, str] = field(default_factory=dict)
    """By order, the token that the warehouse sends back in `aw.complete` when the goods arrive."""
