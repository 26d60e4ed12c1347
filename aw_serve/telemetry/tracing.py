"""OpenTelemetry spans, under the GenAI conventions. Imported only when tracing is on. No span holds text."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from aw_bridge.protocol.requests import Request
from aw_runtime.core.events import (
    Answered,
    Compacted,
    Event,
    HandedOff,
    Parked,
    Retrieved,
    Stopped,
    ToolEnded,
    ToolLost,
    Waiting,
)
from aw_runtime.core.progress import Progress
from aw_runtime.core.state import State
from aw_serve.telemetry.report import Report

_MODEL = ""  # The key of the model call among a dispatch's open spans. The others' keys are call ids.
_PROVIDER_NAMES = {
    "azure": "azure.ai.openai",
    "azure-responses": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "bedrock-mantle": "aws.bedrock",
    "google": "gcp.gemini",
    "google-cloud": "gcp.vertex_ai",
    "google-interactions": "gcp.gemini",
    "mistral": "mistral_ai",
    "openai-chat": "openai",
    "openai-responses": "openai",
    "xai": "x_ai",
}
"""The conventions' names for providers, where they differ from ours."""
_NOT_ERRORS = (
    "ok",
    "replayed",
    "put_back",
    "set_aside",
    "timer",
    "approval_required",
    "budget_exceeded",
    "waiting",
)


class Tracing:
    """Uses the program's tracer provider if it has set one, and otherwise exports by OTLP over HTTP."""

    def __init__(self) -> None:
        self._own = None
        if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            resource = Resource.create({"service.name": "aw-serve"}).merge(OTELResourceDetector().detect())
            self._own = TracerProvider(resource=resource)
            self._own.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
            trace.set_tracer_provider(self._own)
        self._tracer = trace.get_tracer("aw-serve")

    @contextmanager
    def span(self, request: Request) -> Iterator["DispatchSpan"]:
        parent = TraceContextTextMapPropagator().extract(request.trace or {})
        about = {"messaging.system": "nats", "aw.tenant": request.tenant}
        with self._tracer.start_as_current_span(
            "dispatch", parent, SpanKind.CONSUMER, about, record_exception=False
        ) as span:
            traced = DispatchSpan(self._tracer)
            try:
                yield traced
            finally:
                traced.end(span)

    def flush(self) -> None:
        if self._own:
            self._own.force_flush(3000)


class DispatchSpan:
    """The spans of a dispatch's steps. Set `report` before the dispatch's own span ends."""

    def __init__(self, tracer: trace.Tracer) -> None:
        self.report = Report("abandoned")
        self._tracer = tracer
        self._steps: dict[str, Span] = {}

    def end(self, span: Span) -> None:
        for step in self._steps.values():
            _end(step, "interrupted")
        report = self.report
        span.set_attribute("aw.outcome", report.outcome)
        if report.agent:
            span.update_name(f"invoke_agent {report.agent}")
            span.set_attributes(
                {
                    "gen_ai.operation.name": "invoke_agent",
                    "gen_ai.agent.name": report.agent,
                    "aw.run_id": report.run_id,
                }
            )
        if report.outcome not in _NOT_ERRORS:
            _mark(span, report.outcome)

    def watch(self, event: Event | Progress, state: State) -> None:
        steps = self._steps
        match event:
            case Progress(type="model.started" | "summary.started", llm=llm):
                _end(steps.pop(_MODEL, None), "retried")
                provider, model = (llm.provider, llm.model) if llm else ("", "")
                about = {
                    "gen_ai.operation.name": "chat",
                    "gen_ai.provider.name": _PROVIDER_NAMES.get(provider, provider),
                    "gen_ai.request.model": model,
                }
                steps[_MODEL] = self._start(f"chat {model}".strip(), about, state, kind=SpanKind.CLIENT)
            case Progress(call=call) if call:
                checked = state.pending(call.id).checked
                about = {
                    "gen_ai.operation.name": "execute_tool",
                    "gen_ai.tool.name": checked.label,
                    "gen_ai.tool.call.id": call.id,
                }
                if checked.hands_off or not checked.agent:  # A sub-agent's begins with its first step.
                    steps[call.id] = self._start(f"execute_tool {checked.label}", about, state)
            case Retrieved():
                began = time.time_ns() - event.duration_ms * 10**6
                about = {"gen_ai.operation.name": "retrieval"}
                span = self._start("retrieval", about, state, start_time=began)
                _end(span, "search_failed" if event.detail else None)
            case Compacted(summary=None):
                _end(steps.pop(_MODEL, None), "no_summary")
            case Answered(usage=usage) | Compacted(usage=usage):
                span = steps.pop(_MODEL)
                span.set_attribute("gen_ai.usage.input_tokens", usage.tokens_in)
                span.set_attribute("gen_ai.usage.output_tokens", usage.tokens_out)
                if usage.tokens_cached:
                    span.set_attribute("gen_ai.usage.cache_read.input_tokens", usage.tokens_cached)
                span.end()
            case Stopped():
                _end(steps.pop(_MODEL, None), event.reason)
            case ToolEnded():
                _end(steps.pop(event.call_id, None), None if event.status == "ok" else "tool_error")
            case Parked():
                for frame in (*state.callers, state):
                    _end(steps.pop(frame.asked_by.id, None) if frame.asked_by else None, None)
            case Waiting() | HandedOff():
                _end(steps.pop(event.call_id, None), None)
            case ToolLost():
                _end(steps.pop(event.call_id, None), "outcome_unknown")

    def _start(self, name: str, about: dict[str, str], state: State, **options: Any) -> Span:
        """Start a span, under a span for each sub-agent at work. A sub-agent may have begun in an earlier dispatch."""
        parent = None
        for frame in (*state.callers, state):
            if call := frame.asked_by:
                if call.id not in self._steps:
                    agent = next(iter(frame.holders))
                    named = {
                        "gen_ai.operation.name": "invoke_agent",
                        "gen_ai.agent.name": agent,
                        "gen_ai.tool.call.id": call.id,
                    }
                    self._steps[call.id] = self._tracer.start_span(
                        f"invoke_agent {agent}",
                        parent,
                        attributes=named,
                        start_time=options.get("start_time"),
                    )
                parent = trace.set_span_in_context(self._steps[call.id])
        about["gen_ai.agent.name"] = state.spec.agent_id
        return self._tracer.start_span(name, parent, attributes=about, **options)


def _mark(span: Span, error: str) -> None:
    span.set_attribute("error.type", error)
    span.set_status(StatusCode.ERROR)


def _end(span: Span | None, error: str | None) -> None:
    if span:
        if error:
            _mark(span, error)
        span.end()
