"""Stands in for your order system."""

from dataclasses import dataclass, field


@dataclass
class Shop:
    totals: dict[str, float] = field(default_factory=lambda: {"A-1001": 120, "A-1002": 15})
    refunds: dict[str, tuple[str, float]] = field(default_factory=dict)
