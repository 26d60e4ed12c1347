"""A journal as a timeline that a person can read."""

from collections.abc import Iterator
from datetime import datetime

from aw_bridge.protocol.responses import Park
from aw_runtime.core import events as e
from aw_runtime.core.fold import fold
from aw_runtime.core.keys import idempotency_key
from aw_runtime.core.result import park_of
from aw_serve.cli.printer import describe_park, resume_advice
from aw_serve.cli.terminal import compact
from aw_serve.queries.costs import Cost, cost_of
from aw_serve.queries.runs import status_of
from aw_serve.queries.steps import SHOWN_AS, Step, steps_of
from aw_serve.queries.text import counted, safe, when

_WIDTH = 400
_EFFECTS = {"read": ", a read", "idempotent": ", idempotent", "write": ", a write"}

_LOST = "lost: Redis no longer has its park, so it can't be resumed. It may have gone on first"


def timeline(events: list[e.Event], *, lost: bool = False) -> Iterator[str]:
    first = events[0]
    assert isinstance(first, e.Started)
    state, llm = fold(events), first.spec.llm
    yield f"Run      {safe(first.run_id)}"
    yield f"Agent    {safe(first.spec.agent_id)}" + (
        f" ({safe(llm.provider)} {safe(llm.model)}".rstrip() + ")" if llm else ""
    )
    if first.route:
        yield f"Goes to  {safe(', and on to '.join(spec.agent_id for spec in first.route))}, by an earlier handoff"
    if first.digest:
        yield f"Pack     {first.digest}"
    yield f"Session  {safe(first.session_id)} (tenant {first.tenant}, env {first.env})"
    yield f"Started  {when(first.at)}"
    if first.beside:
        yield f"Beside   {safe(first.beside.run_id)}, which was parked"
    if first.requester and first.requester.waits:
        yield f"Answers  {compact(first.requester.correlation_id)}, when it ends"
    yield ""
    steps = [*steps_of(events)]
    width = max(2 * step.depth + len(step.agent) + 2 for step in steps) if first.spec.colleagues else 0
    for step in steps:
        for number, (label, text) in enumerate([*_verdicts(step.event), *_lines(step)]):
            clock = f"+{step.event.at - first.at:.3f}s" if number == 0 else ""
            who = safe("  " * step.depth + step.agent if width and number == 0 else "").ljust(width)
            yield f"{clock:>11}  {who}{label:<9} {text}"
    yield ""
    yield f"Status   {_LOST if lost else status_of(state)}"
    usage = e.Usage(
        state.tokens_in, state.tokens_out, state.cost_usd, 0, state.tokens_cached, state.estimated
    )
    calls = f"{counted(state.iterations, 'model call')}, {counted(state.tool_calls, 'finished tool call')}"
    yield f"Used     {calls}, {_tokens(usage, cost_of(events))}"
    if doubted := state.in_doubt:
        call = doubted.checked.call
        yield f"In doubt {call.name} ({call.id}) may or may not have happened"
        yield f"         Its idempotency key is {idempotency_key(state, call)}"
    if state.park and state.park.reason != "waiting" and not lost:
        yield ""
        yield from resume_advice(first.run_id, Park.model_validate(park_of(state)))


def _tokens(usage: e.Usage, cost: Cost) -> str:
    price = ", cost unknown" * cost.lacks_a_part if cost.usd is None else f", {cost.words('${:.6f}')}"
    cached = f" ({usage.tokens_cached} cached)" if usage.tokens_cached else ""
    notes = ", estimated" * usage.estimated + (
        f", from the fallback {safe(usage.model)}" if usage.model else ""
    )
    return f"{usage.tokens_in} tokens in{cached}, {usage.tokens_out} out{price}{notes}"


def _verdicts(event: e.Event) -> Iterator[tuple[str, str]]:
    did = {"denied": "denies", "monitored": "would deny", "rewrote": "rewrites"}
    for verdict in event.verdicts if isinstance(event, e.Judged) else ():
        yield "guardrail", f"{safe(verdict.cap_id)} {did[verdict.outcome]} the {verdict.direction} text"


def _lines(step: Step) -> Iterator[tuple[str, str]]:
    match event := step.event:
        case e.Started(act=act) if act:
            did = {"take_over": "takes over", "hand_back": "hands back"}.get(act.kind)
            yield "person", f"{compact(act.by)} {did or f'says {compact(event.text, _WIDTH)}'}"
        case e.Started():
            yield "user", compact(event.text, _WIDTH)
            for file in event.attachments:
                size = "by its address" if file.url else f"{file.size} bytes"
                yield "", f"attaches {compact(file.name or 'a file', _WIDTH)} ({file.media_type}, {size})"
        case e.Compacted(summary=None):
            yield "summary", safe(event.detail)
        case e.Compacted(summary=summary) if summary:
            yield "summary", f"{event.usage.duration_ms} ms, {_tokens(event.usage, cost_of([event]))}"
            yield "", f"of all but the last {summary.keeps} turns: {compact(summary.text, _WIDTH)}"
        case e.Admitted() | e.Guarded() if event.text is not None:
            yield "" if event.verdicts else "hook", f"rewrote it as {compact(event.text, _WIDTH)}"
        case e.Retrieved():
            found = f"{counted(len(event.passages), 'passage')}, {counted(len(event.facts), 'fact')}"
            yield "search", f"{event.duration_ms} ms, {found}"
            for passage in event.passages:
                page = f", page {passage.page}" if passage.page else ""
                yield "", f"{safe(passage.source)}{page}: {compact(passage.text, _WIDTH // 4)}"
            yield from (("", f"fact: {compact(fact, _WIDTH)}") for fact in event.facts if fact)
            if event.detail:
                yield "", safe(event.detail)
        case e.Answered():
            yield "model", f"{event.usage.duration_ms} ms, {_tokens(event.usage, cost_of([event]))}"
            if event.detail:
                yield "", f"after {safe(event.detail)}"
            if event.text:
                yield "", f"says {compact(event.text, _WIDTH)}"
            for checked in event.calls:
                call = checked.call
                kind = "" if checked.agent else _EFFECTS[checked.effect]
                yield "", f"calls {call.name}({compact(call.args, _WIDTH)}) as {call.id}{kind}"
            if event.ends_conversation:
                yield "", "and ends the conversation"
            if event.cut:
                yield "", "and is cut off by the token limit"
            if event.misfit:
                yield "", f"which doesn't fit the schema: {safe(event.misfit)}"
        case e.Intended() | e.Withdrawn() | e.ToolEnded() | e.ToolLost() | e.Waiting() | e.Completed():
            assert step.call
            yield "tool", f"{step.call.name} ({event.call_id}) {_tool_status(event)}"
        case e.HandedOff():
            yield "handoff", f"to {safe(event.spec.agent_id)}"
        case e.Delegated():
            yield "asks", f"{safe(event.spec.agent_id)} ({event.call_id})"
        case e.Parked():
            until = event.expires_at and when(datetime.fromisoformat(event.expires_at).timestamp())
            yield "parked", event.reason + (f", until {until}" if until else "")
            for line in describe_park(Park(id=event.id, session_id="", **event.details)):
                yield "", line.strip()
        case e.Resumed():
            resolved = (
                "by trying again" if event.retry else f"with the result {compact(event.result, _WIDTH)}"
            )
            how = (
                f"with {compact(event.approve or event.extend)}"
                if event.approve or event.extend
                else resolved
            )
            yield "resumed", how + (f", because {compact(event.reason, _WIDTH)}" if event.reason else "")
            if event.by:
                yield "", f"by {compact(event.by)}"
            if isinstance(event, e.Edited):
                yield "", f"with the arguments changed to {compact(event.edit, _WIDTH)}"
            if event.other:
                yield "", f"with the other fields {compact(event.other, _WIDTH)}"
        case e.Recovered():
            yield event.cause, f"some time before this; taken over by {safe(event.replica)}"
        case e.Stopped():
            yield "stopped", f"{event.reason}: {safe(event.detail or event.reply or event.message)}"
        case e.Ended():
            reply = f", replying {compact(event.reply, _WIDTH)}" if event.reply else ""
            yield "ended", SHOWN_AS.get(event.reason, event.reason) + reply


def _tool_status(event: e.Intended | e.Withdrawn | e.ToolEnded | e.ToolLost | e.Waiting | e.Completed) -> str:
    match event:
        case e.Intended():
            return f"begins at {when(event.at)} on {safe(event.replica)}"
        case e.Withdrawn():
            return "was not called after all"
        case e.ToolLost() if event.check:
            return f"is still in doubt: {safe(event.detail)}"
        case e.ToolLost():
            return f"has an unknown outcome after {event.duration_ms} ms: {safe(event.detail)}"
        case e.Waiting():
            return f"waits for its result until {when(event.at + event.timeout)}"
        case e.Completed(timed_out=True):
            return "timed out"
        case e.Completed():
            given = "result" if event.error is None else "error"
            return f"was given the {given} {compact(getattr(event, given), _WIDTH)}"
        case e.ToolEnded(by_check=True):
            return f"had happened, as its check found: {compact(event.result, _WIDTH)}"
        case e.ToolEnded(status="ok"):
            return f"returned {compact(event.result, _WIDTH)} in {event.duration_ms} ms"
    return f"{event.status} after {event.duration_ms} ms: {compact(event.detail or event.result, _WIDTH)}"
