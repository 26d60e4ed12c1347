"""Runs an eval's turns side by side, and stops early for its cost, a provider's outage or an interrupt."""

import asyncio
from collections.abc import AsyncIterable, Callable, Coroutine, Iterable
from typing import Any, Generic, Protocol, TypeVar

from aw_ledger.errors import LedgerUnavailable
from aw_runtime.core.events import Event, Stopped
from aw_serve.evals.figures import Used
from aw_serve.packs.fault import PackFault
from aw_serve.record.values import RecordUnavailable

_FAILURES_IN_AN_OUTAGE = 3


class Outcome(Protocol):
    spent: Used
    outage: str | None

    @property
    def was_tried(self) -> bool: ...


Item = TypeVar("Item")
Result = TypeVar("Result", bound=Outcome)


def outage_in(events: Iterable[Event]) -> str | None:
    """How a provider failed, a sub-agent's too, unless it only rejected what the agent sent."""
    stops = (event for event in events if isinstance(event, Stopped))
    return next((stop.detail or stop.cause for stop in stops if stop.cause not in (None, "rejected")), None)


class Batch(Generic[Result]):
    """`on_result` is called with the number that are done."""

    def __init__(self, at_once: int, max_cost: float | None, on_result: Callable[[int], None]) -> None:
        self._at_once, self._max_cost, self._on_result = at_once, max_cost, on_result
        self.results: list[Result] = []
        self.partial: str | None = None
        """Why it stopped early."""
        self.spent = Used()
        self._unanswered: list[Result] = []
        """The last results in a row for which the provider failed."""
        self._has_had_an_answer = False

    async def run(
        self, items: AsyncIterable[Item], work: Callable[[Item], Coroutine[Any, Any, Result]]
    ) -> None:
        running: set[asyncio.Task[Result]] = set()
        try:
            async for item in items:
                while running and not (self.partial or self._has_room(len(running))):
                    running = await self._collect(running)
                self.partial = self.partial or self._why_too_dear()
                if self.partial:
                    break
                running.add(asyncio.create_task(work(item)))
            while running and len(self._unanswered) < _FAILURES_IN_AN_OUTAGE:
                running = await self._collect(running)
        except asyncio.CancelledError:
            self.partial = "it was interrupted"
        except (LedgerUnavailable, RecordUnavailable) as error:
            self.partial = f"the record can't be read: {error}"
        except PackFault as fault:
            if not self.results:
                raise
            self.partial = f"a pack won't load: {fault.args[0]}"
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)
        if self._unanswered and (
            len(self._unanswered) >= _FAILURES_IN_AN_OUTAGE or not self._has_had_an_answer
        ):
            self.partial = f"the provider isn't answering: {self._unanswered[-1].outage}"
        else:
            self.results += self._unanswered

    def _has_room(self, running: int) -> bool:
        """Under a limit on cost, each turn that is running is taken to cost what the others did."""
        if self._max_cost is None:
            return running < self._at_once
        spent = self.spent.cost.usd or 0
        mean = spent / len(self.results) if spent and self.results else self._max_cost
        return running < self._at_once and spent + (running + 1) * mean <= self._max_cost

    def _why_too_dear(self) -> str | None:
        cost = self.spent.cost
        if self._max_cost is not None and cost.lacks_a_part:
            return "a model's price isn't known, so --max-cost can't be kept to; add `pricing` to its agent"
        is_spent = self._max_cost is not None and (cost.usd or 0) >= self._max_cost
        return f"it has spent ${cost.usd:.4f}, and --max-cost is ${self._max_cost:g}" if is_spent else None

    async def _collect(self, running: set[asyncio.Task[Result]]) -> set[asyncio.Task[Result]]:
        done, left = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        for result in [task.result() for task in done]:
            self.spent = Used.sum([self.spent, result.spent])
            if result.outage:
                self._unanswered.append(result)
            elif not result.was_tried or len(self._unanswered) >= _FAILURES_IN_AN_OUTAGE:
                self.results.append(result)
            else:
                self.results += [*self._unanswered, result]
                self._unanswered, self._has_had_an_answer = [], True
        if len(self._unanswered) >= _FAILURES_IN_AN_OUTAGE:
            self.partial = "the provider isn't answering"
        self._on_result(len(self.results))
        return left
