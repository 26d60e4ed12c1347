"""Prometheus metrics. Label values come from our own code, agent files and the tenants file, never from callers."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Protocol, get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.core import GaugeMetricFamily

from aw_bridge.jetstream.dead_letters import Letter, Reason
from aw_bridge.worker.slots import Slots
from aw_runtime.core.events import (
    Event,
    HandedOff,
    Parked,
    ParkReason,
    Recovered,
    Retrieved,
    ToolEnded,
    ToolLost,
    Usage,
    Verdict,
    Waiting,
)
from aw_runtime.core.progress import Progress
from aw_runtime.core.state import State
from aw_serve.telemetry.series import Counts, Times


class TenantLabels(Protocol):
    fault: str | None

    def label(self, tenant: str) -> str | None:
        """None if tenants have no labels."""

    def labels(self) -> list[str]: ...


class Metrics:
    def __init__(self, slots: Slots, tenants: TenantLabels) -> None:
        self._slots, self._tenants = slots, tenants
        self._label = tenants.label
        self.set_aside: Mapping[str, int] = {}
        disable_created_metrics()  # type: ignore[no-untyped-call]
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter, gauge = partial(Counter, registry=registry), partial(Gauge, registry=registry)
        counts, times = partial(Counts, registry), partial(Times, registry)

        self._dispatches = counts("aw_dispatches", "Dispatches handled", ["outcome"]).of
        self.queue_wait = times(
            "aw_queue_wait_seconds", "From a request's being stored to its turn's start", []
        )
        self._turn_time = times("aw_turn_seconds", "Time that a delivery spent running its turn", ["agent"])
        self._model_time = times("aw_model_seconds", "Model calls, with their retries", ["agent"])
        self._tool_time = times("aw_tool_seconds", "Tool calls", ["agent", "tool", "status"])
        self._tokens = counts("aw_tokens", "Tokens used", ["agent", "direction"]).of
        self._cost = counts("aw_cost_usd", "Cost of model calls whose price is known", ["agent"]).of
        self._unpriced = counts("aw_unpriced_calls", "Model calls whose cost is unknown", ["agent"]).of
        self.replays = counter("aw_replays", "Responses sent from the ledger")
        self._recoveries = counts("aw_recoveries", "Runs taken over", ["cause"]).of
        self._parks = counts("aw_parks", "Runs parked", ["reason"]).of
        self._handoffs = counts("aw_handoffs", "Conversations handed off", ["agent", "to"]).of
        self._verdicts = counts(
            "aw_guardrail_verdicts", "Texts denied or rewritten", ["agent", "cap_id", "direction", "outcome"]
        ).of
        self._search_time = times("aw_search_seconds", "Searches of knowledge and facts", ["agent", "status"])
        self._dead_letters = counts("aw_dead_letters", "Requests given up on", ["reason"]).of
        self.ledger_errors = counter("aw_ledger_errors", "Ledger calls that failed")
        self._tenant_dispatches = counts(
            "aw_tenant_dispatches", "Dispatches, by tenant", ["tenant", "outcome"]
        ).of
        self._tenant_cost = counts("aw_tenant_cost_usd", "Cost, by tenant", ["tenant"]).of
        registry.register(self)
        gauge("aw_in_flight", "Turns running").set_function(lambda: slots.count - slots.free)
        gauge("aw_waiting", "Requests held with no slot").set_function(lambda: slots.waiting)

        # These start at 0, so that an alert sees their first rise.
        for series, values in (
            (self._dispatches, ("ok", "invoke_failed")),
            (self._recoveries, ("crash", "handover")),
            (self._parks, get_args(ParkReason)),
            (self._dead_letters, get_args(Reason)),
        ):
            for value in values:
                series[value,] = 0

    def collect(self) -> Iterator[GaugeMetricFamily]:
        labels = self._tenants.labels()
        refused = bool(self._tenants.fault)
        yield GaugeMetricFamily(
            "aw_tenants_file_refused", "1 while the last good file stands in", int(refused)
        )
        for name, meaning, counts in (
            ("aw_tenant_in_flight", "Turns running, by tenant", self._slots.by_tenant),
            ("aw_tenant_set_aside", "Requests set aside in the whole fleet, by tenant", self.set_aside),
        ):
            family, sums = GaugeMetricFamily(name, meaning, labels=["tenant"]), dict.fromkeys(labels, 0)
            for tenant, count in counts.items():
                if label := self._label(tenant):
                    sums[label] = sums.get(label, 0) + count
            for label, count in sums.items():
                family.add_metric([label], count)
            yield family

    def count_dispatch(self, tenant: str, outcome: str) -> None:
        self._dispatches[outcome,] += 1
        if label := self._label(tenant):
            self._tenant_dispatches[label, outcome] += 1

    def count_letter(self, letter: Letter) -> None:
        self._dead_letters[letter.reason,] += 1

    def count_turn(self, agent: str, seconds: float) -> None:
        self._turn_time.observe(seconds, agent)

    def count_usage(self, agent: str, tenant: str, usage: Usage) -> None:
        self._model_time.observe(usage.duration_ms / 1000, agent)
        self._tokens[agent, "in"] += max(0, usage.tokens_in)
        self._tokens[agent, "out"] += max(0, usage.tokens_out)
        self._unpriced[agent,] += usage.unpriced
        if usage.cost_usd and usage.cost_usd > 0:
            self._cost[agent,] += usage.cost_usd
            if label := self._label(tenant):
                self._tenant_cost[label,] += usage.cost_usd

    def count_verdicts(self, agent: str, verdicts: Iterable[Verdict]) -> None:
        for verdict in verdicts:
            self._verdicts[agent, verdict.cap_id, verdict.direction, verdict.outcome] += 1

    def watch(self, event: Event | Progress, state: State) -> None:
        if isinstance(event, (ToolEnded, ToolLost, Waiting)):
            tool = state.pending(event.call_id).checked.label
            status = "waiting" if isinstance(event, Waiting) else getattr(event, "status", "unknown")
            self._tool_time.observe(event.duration_ms / 1000, state.spec.agent_id, tool, status)
        elif isinstance(event, Retrieved):
            status = "error" if event.detail else "ok"
            self._search_time.observe(event.duration_ms / 1000, state.spec.agent_id, status)
        elif isinstance(event, HandedOff):
            self._handoffs[state.spec.agent_id, event.spec.agent_id] += 1
        elif isinstance(event, Parked):
            self._parks[event.reason,] += 1
        elif isinstance(event, Recovered):
            self._recoveries[event.cause,] += 1
