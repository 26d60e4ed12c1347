"""Prometheus metrics. Label values come from our own code and from agent files, never from callers."""

from collections.abc import Callable
from typing import Generic, TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from aw_bridge.slots import Slots
from aw_runtime.events import (
    Answered,
    Event,
    Parked,
    Progress,
    Recovered,
    Stopped,
    ToolEnded,
    ToolLost,
    Usage,
)
from aw_runtime.state import State

M = TypeVar("M")
_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class _Labelled(dict[str | tuple[str, ...], M], Generic[M]):
    """A metric's children by label, since `labels()` costs more than the observation."""

    def __init__(self, labels: Callable[..., M], *known: str) -> None:
        self._labels = labels
        self.update({value: labels(value) for value in known})

    def __missing__(self, key: str | tuple[str, ...]) -> M:
        child = self[key] = self._labels(key) if isinstance(key, str) else self._labels(*key)
        return child


class Metrics:
    def __init__(self, slots: Slots) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, labels: list[str], *known: str) -> _Labelled[Counter]:
            return _Labelled(Counter(f"aw_{name}", text, labels, registry=registry).labels, *known)

        def seconds(name: str, text: str, labels: list[str]) -> Histogram:
            return Histogram(f"aw_{name}_seconds", text, labels, registry=registry, buckets=_SECONDS)

        self.dispatches = counter("dispatches", "Dispatches handled", ["outcome"], "ok", "invoke_failed")
        self.queue_wait = seconds("queue_wait", "From a request's being stored to its turn's start", [])
        self.turn_time = _Labelled(
            seconds("turn", "Time that a delivery spent running its turn", ["agent"]).labels
        )
        self.model_time = _Labelled(seconds("model", "Model calls, with their retries", ["agent"]).labels)
        self.tool_time = _Labelled(seconds("tool", "Tool calls", ["agent", "tool", "status"]).labels)
        self.tokens = counter("tokens", "Tokens used", ["agent", "direction"])
        self.cost = counter("cost_usd", "Cost of model calls whose price is known", ["agent"])
        self.replays = Counter("aw_replays", "Responses sent from the ledger", registry=registry)
        self.recoveries = counter("recoveries", "Runs taken over", ["cause"], "crash", "handover")
        reasons = ("budget_exceeded", "approval_required", "needs_reconciliation")
        self.parks = counter("parks", "Runs parked", ["reason"], *reasons)
        reasons_dead = ("invalid_request", "expired", "crashed", "unreadable")
        self.dead_letters = counter("dead_letters", "Requests given up on", ["reason"], *reasons_dead)
        self.ledger_errors = Counter("aw_ledger_errors", "Ledger calls that failed", registry=registry)
        count = slots.free
        Gauge("aw_in_flight", "Turns running", registry=registry).set_function(lambda: count - slots.free)
        Gauge("aw_waiting", "Requests held with no slot", registry=registry).set_function(
            lambda: slots.waiting
        )

    def watch(self, event: Event | Progress, state: State) -> None:
        agent = state.start.spec.agent_id
        if isinstance(event, Answered | Stopped):
            if event.usage:
                self._count(agent, event.usage)
        elif isinstance(event, ToolEnded | ToolLost):
            checked = state.pending(event.call_id).checked
            # A call that was refused may bear any name that a user talked the model into.
            tool = "(refused)" if checked.error else checked.call.name
            status = event.status if isinstance(event, ToolEnded) else "unknown"
            self.tool_time[agent, tool, status].observe(event.duration_ms / 1000)
        elif isinstance(event, Parked):
            self.parks[event.reason].inc()
        elif isinstance(event, Recovered):
            self.recoveries[event.cause].inc()

    def _count(self, agent: str, usage: Usage) -> None:
        self.model_time[agent].observe(usage.duration_ms / 1000)
        self.tokens[agent, "in"].inc(usage.tokens_in)
        self.tokens[agent, "out"].inc(usage.tokens_out)
        if usage.cost_usd:
            self.cost[agent].inc(usage.cost_usd)
