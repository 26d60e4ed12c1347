"""What an eval's turns have used, and how sure a rate is."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, Self

from aw_runtime.core.events import Event
from aw_runtime.core.result import TurnResult
from aw_runtime.core.state import State
from aw_serve.queries.costs import Cost, cost_of, total

_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True, slots=True)
class Used:
    tokens_in: int = 0
    tokens_out: int = 0
    cost: Cost = Cost()  # noqa: RUF009
    seconds: float = 0
    """In model calls, apart from waits for a provider."""

    @classmethod
    def in_events(cls, events: list[Event]) -> Self:
        calls = [usage for event in events if (usage := getattr(event, "usage", None))]
        seconds = sum(each.duration_ms - each.waited_ms for each in calls) / 1000
        return cls(
            sum(each.tokens_in for each in calls),
            sum(each.tokens_out for each in calls),
            cost_of(events),
            seconds,
        )

    @classmethod
    def by(cls, result: TurnResult | State) -> Self:
        is_unpriced = result.cost_usd is None and bool(result.tokens_in or result.tokens_out)
        return cls(
            result.tokens_in, result.tokens_out, Cost(result.cost_usd, is_unpriced or result.cost_partial)
        )

    @classmethod
    def sum(cls, parts: Iterable["Used"]) -> Self:
        every = [*parts]
        tokens = sum(each.tokens_in for each in every), sum(each.tokens_out for each in every)
        return cls(*tokens, total(each.cost for each in every), sum(each.seconds for each in every))

    def fields(self) -> dict[str, Any]:
        tokens = {"tokens_in": self.tokens_in, "tokens_out": self.tokens_out}
        return {**tokens, **self.cost.fields(), "seconds": round(self.seconds, 3)}


@dataclass(frozen=True, slots=True)
class Rate:
    count: int
    of: int

    @property
    def percent(self) -> float:
        return 100 * self.count / (self.of or 1)

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's, at 95%, in percent. Unlike the usual one, it holds for few turns and for a count of 0."""
        middle = self.count + _Z**2 / 2
        spread = _Z * (self.count * (self.of - self.count) / (self.of or 1) + _Z**2 / 4) ** 0.5
        low, high = (100 * (middle + side * spread) / (self.of + _Z**2) for side in (-1, 1))
        return round(abs(low), 1), round(high, 1)

    def fields(self) -> dict[str, Any]:
        return {
            "count": self.count,
            "of": self.of,
            "percent": round(self.percent, 2),
            "interval": self.interval,
        }

    def __str__(self) -> str:
        low, high = self.interval
        return f"{self.count:,} of {self.of:,} ({self.percent:.1f}%; likely {low:g} to {high:g}%)"
