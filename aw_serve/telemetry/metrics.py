"""Prometheus metrics. Label values come from our own code and from agent files, never from callers."""

from functools import partial
from typing import get_args

from prometheus_client import CollectorRegistry, Gauge, ProcessCollector

from aw_bridge.worker.slots import Slots
from aw_runtime.core.events import Event, Parked, ParkReason, Progress, Recovered, ToolEnded, ToolLost, Usage
from aw_runtime.core.state import State
from aw_serve.telemetry.instruments import Counter, Seconds

_DEAD_REASONS = ("invalid_request", "expired", "crashed", "unreadable")


class Metrics:
    def __init__(self, slots: Slots) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter, seconds = partial(Counter, registry), partial(Seconds, registry)

        self.dispatches = counter(
            "aw_dispatches", "Dispatches handled", ("outcome",), ("ok", "invoke_failed")
        )
        self.queue_wait = seconds(
            "aw_queue_wait_seconds", "From a request's being stored to its turn's start"
        )
        self.turn_time = seconds("aw_turn_seconds", "Time that a delivery spent running its turn", ("agent",))
        self.model_time = seconds("aw_model_seconds", "Model calls, with their retries", ("agent",))
        self.tool_time = seconds("aw_tool_seconds", "Tool calls", ("agent", "tool", "status"))
        self.tokens = counter("aw_tokens", "Tokens used", ("agent", "direction"))
        self.cost = counter("aw_cost_usd", "Cost of model calls whose price is known", ("agent",))
        self.replays = counter("aw_replays", "Responses sent from the ledger")
        self.recoveries = counter("aw_recoveries", "Runs taken over", ("cause",), ("crash", "handover"))
        self.parks = counter("aw_parks", "Runs parked", ("reason",), get_args(ParkReason))
        self.dead_letters = counter("aw_dead_letters", "Requests given up on", ("reason",), _DEAD_REASONS)
        self.ledger_errors = counter("aw_ledger_errors", "Ledger calls that failed")
        count = slots.free
        Gauge("aw_in_flight", "Turns running", registry=registry).set_function(lambda: count - slots.free)
        Gauge("aw_waiting", "Requests held with no slot", registry=registry).set_function(
            lambda: slots.waiting
        )

    def count_usage(self, agent: str, usage: Usage) -> None:
        self.model_time.observe(usage.duration_ms / 1000, agent)
        self.tokens.values[agent, "in"] += usage.tokens_in
        self.tokens.values[agent, "out"] += usage.tokens_out
        if usage.cost_usd:
            self.cost.add(agent, amount=usage.cost_usd)

    def watch(self, event: Event | Progress, state: State) -> None:
        if isinstance(event, (ToolEnded, ToolLost)):
            tool = state.pending(event.call_id).checked.label
            status = event.status if isinstance(event, ToolEnded) else "unknown"
            self.tool_time.observe(event.duration_ms / 1000, state.start.spec.agent_id, tool, status)
        elif isinstance(event, Parked):
            self.parks.add(event.reason)
        elif isinstance(event, Recovered):
            self.recoveries.add(event.cause)
