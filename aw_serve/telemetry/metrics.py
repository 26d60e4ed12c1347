"""Prometheus metrics. Label values come from our own code, agent files and the tenants file, never from callers."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Protocol, get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.core import GaugeMetricFamily

from aw_bridge.protocol.letters import Letter, Reason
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

_BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class TenantLabels(Protocol):
    fault: str | None

    def label(self, tenant: str) -> str | None:
        """Return the tenant's label, or None if metrics aren't kept by tenant."""

    def labels(self) -> list[str]: ...


class Metrics:
    def __init__(self, slots: Slots, tenants: TenantLabels) -> None:
        self._slots, self._tenants = slots, tenants
        self.set_aside: Mapping[str, int] = {}
        disable_created_metrics()  # type: ignore[no-untyped-call]
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter, gauge = partial(Counter, registry=registry), partial(Gauge, registry=registry)
        histogram = partial(Histogram, registry=registry, buckets=_BUCKETS)

        self._dispatches = counter("aw_dispatches", "Dispatches handled", ["outcome"])
        self.queue_wait = histogram(
            "aw_queue_wait_seconds", "From a request's being stored to its turn's start"
        )
        self._turn_time = histogram(
            "aw_turn_seconds", "Time that a delivery spent running its turn", ["agent"]
        )
        self._model_time = histogram("aw_model_seconds", "Model calls, with their retries", ["agent"])
        self._tool_time = histogram("aw_tool_seconds", "Tool calls", ["agent", "tool", "status"])
        self._tokens = counter("aw_tokens", "Tokens used", ["agent", "direction"])
        self._cost = counter("aw_cost_usd", "Cost of model calls whose price is known", ["agent"])
        self._unpriced = counter("aw_unpriced_calls", "Model calls whose cost is unknown", ["agent"])
        self.replays = counter("aw_replays", "Responses sent from the ledger")
        self.notifications = counter("aw_notifications", "Attempts at notifications", ["outcome"])
        self._recoveries = counter("aw_recoveries", "Runs taken over", ["cause"])
        self._parks = counter("aw_parks", "Runs parked", ["reason"])
        self._handoffs = counter("aw_handoffs", "Conversations handed off", ["agent", "to"])
        self._verdicts = counter(
            "aw_guardrail_verdicts", "Texts denied or rewritten", ["agent", "cap_id", "direction", "outcome"]
        )
        self._search_time = histogram(
            "aw_search_seconds", "Searches of knowledge and facts", ["agent", "status"]
        )
        self._dead_letters = counter("aw_dead_letters", "Requests given up on", ["reason"])
        self.ledger_errors = counter("aw_ledger_errors", "Ledger calls that failed")
        self._tenant_dispatches = counter(
            "aw_tenant_dispatches", "Dispatches, by tenant", ["tenant", "outcome"]
        )
        self._tenant_cost = counter("aw_tenant_cost_usd", "Cost, by tenant", ["tenant"])
        registry.register(self)
        gauge("aw_in_flight", "Turns running").set_function(lambda: slots.count - slots.free)
        self.record_owed = gauge("aw_record_owed", "Sessions that the database lacks part of")
        self.record_lag = gauge("aw_record_lag_seconds", "How far the database is behind")
        gauge("aw_waiting", "Requests held with no slot").set_function(lambda: slots.waiting)

        # These series start at 0, so that an alert sees their first increase.
        for metric, values in (
            (self._dispatches, ("ok", "invoke_failed")),
            (self._recoveries, ("crash", "handover")),
            (self._parks, get_args(ParkReason)),
            (self._dead_letters, get_args(Reason)),
        ):
            for value in values:
                metric.labels(value)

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
                if label := self._tenants.label(tenant):
                    sums[label] = sums.get(label, 0) + count
            for label, count in sums.items():
                family.add_metric([label], count)
            yield family

    def count_dispatch(self, tenant: str, outcome: str) -> None:
        self._dispatches.labels(outcome).inc()
        if label := self._tenants.label(tenant):
            self._tenant_dispatches.labels(label, outcome).inc()

    def count_letter(self, letter: Letter) -> None:
        self._dead_letters.labels(letter.reason).inc()

    def count_turn(self, agent: str, seconds: float) -> None:
        self._turn_time.labels(agent).observe(seconds)

    def count_usage(self, agent: str, tenant: str, usage: Usage) -> None:
        self._model_time.labels(agent).observe(usage.duration_ms / 1000)
        self._tokens.labels(agent, "in").inc(max(0, usage.tokens_in))
        self._tokens.labels(agent, "out").inc(max(0, usage.tokens_out))
        self._unpriced.labels(agent).inc(usage.unpriced)
        if usage.cost_usd and usage.cost_usd > 0:
            self._cost.labels(agent).inc(usage.cost_usd)
            if label := self._tenants.label(tenant):
                self._tenant_cost.labels(label).inc(usage.cost_usd)

    def count_verdicts(self, agent: str, verdicts: Iterable[Verdict]) -> None:
        for verdict in verdicts:
            self._verdicts.labels(agent, verdict.cap_id, verdict.direction, verdict.outcome).inc()

    def watch(self, event: Event | Progress, state: State) -> None:
        if isinstance(event, (ToolEnded, ToolLost, Waiting)):
            tool = state.pending(event.call_id).checked.label
            status = "waiting" if isinstance(event, Waiting) else getattr(event, "status", "unknown")
            self._tool_time.labels(state.spec.agent_id, tool, status).observe(event.duration_ms / 1000)
        elif isinstance(event, Retrieved):
            status = "error" if event.detail else "ok"
            self._search_time.labels(state.spec.agent_id, status).observe(event.duration_ms / 1000)
        elif isinstance(event, HandedOff):
            self._handoffs.labels(state.spec.agent_id, event.spec.agent_id).inc()
        elif isinstance(event, Parked):
            self._parks.labels(event.reason).inc()
        elif isinstance(event, Recovered):
            self._recoveries.labels(event.cause).inc()
