"""Adds up costs, some of which may be unknown."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from aw_runtime.core.events import Event


class Cost(NamedTuple):
    usd: float | None = None
    """The sum of the parts that are known. None if no part is."""
    lacks_a_part: bool = False

    def fields(self) -> dict[str, Any]:
        partial = self.lacks_a_part and self.usd is not None
        return {"cost_usd": self.usd} | ({"cost_partial": True} if partial else {})

    def words(self, template: str) -> str:
        """Format the cost. With the template "${:.2f}", a partial sum gives "at least $0.50"."""
        return "unknown" if self.usd is None else "at least " * self.lacks_a_part + template.format(self.usd)


def total(costs: Iterable[Cost]) -> Cost:
    parts = [*costs]
    known = [part.usd for part in parts if part.usd is not None]
    return Cost(round(sum(known), 9) if known else None, any(part.lacks_a_part for part in parts))


def cost_of(events: Iterable[Event]) -> Cost:
    calls = (usage for event in events if (usage := getattr(event, "usage", None)))
    return total(Cost(usage.cost_usd, usage.unpriced) for usage in calls)
