"""Makes a model call with its hooks, and returns the event to record or raises Stop."""

from typing import Any

from aw_runtime.core.events import Answered, CheckedCall, Given, Stopped, Usage, Verdict
from aw_runtime.core.history import Fitted, History, with_results_cut
from aw_runtime.core.messages import ContextTooLong, MaybeTooLong, ModelAnswer, ModelRequest, ToolCall
from aw_runtime.core.prompts import given_to, own_messages
from aw_runtime.core.state import State
from aw_runtime.core.stops import Stop
from aw_runtime.core.values import clean, jsonable
from aw_runtime.engine.attempts import Attempts
from aw_runtime.engine.calls import check_calls, read_args
from aw_runtime.engine.context import visible_history
from aw_runtime.engine.conversation import END_CONVERSATION, take_final_message
from aw_runtime.engine.faults import scrub
from aw_runtime.engine.guardrails import judge
from aw_runtime.engine.hooks import before_model, hook_failed, run_hook
from aw_runtime.engine.overflow import smaller_requests
from aw_runtime.engine.redaction import redact_answer, redact_given
from aw_runtime.engine.resources import Resources

REFUSED = "The assistant declined to answer."
TOO_LONG = "This request is too long for the assistant to read."
NO_ANSWER = "The assistant ran out of room before it could answer."


async def call_model(state: State, history: History, resources: Resources, attempts: Attempts) -> Answered:
    spec, toolkit, usage, given = state.spec, resources.toolkit, None, None
    may_end = state.conversational and END_CONVERSATION.name not in toolkit.tools
    try:
        request, given, answer, fitted = await _ask(state, history, resources, attempts, may_end)
        usage, stop = attempts.usage(answer), answer.stop
        if may_end or toolkit.after_model or toolkit.outbound:  # Hooks see parsed arguments.
            answer.tool_calls = [ToolCall(c.id, c.name, read_args(c.args)) for c in answer.tool_calls]
        if stop == "length" and not (answer.text.strip() or answer.tool_calls):
            detail = (
                "the token limit was reached before any answer; raise llm.max_tokens, or lower llm.reasoning"
            )
            raise Stop(Stopped(reason="error", message=NO_ANSWER, detail=detail, usage=usage))
        if stop == "refusal":
            answer.tool_calls = []
        ends = may_end and take_final_message(request, answer)
        if toolkit.after_model:
            answer = await _after_model(answer, state, resources)
            ends = (may_end and take_final_message(request, answer)) or ends
        if state.closing and answer.tool_calls:
            answer.tool_calls, answer.reasoning, answer.parts = [], None, None
        answer, verdicts = await _screen(answer, state, resources, usage)
        if "refusal" in (stop, answer.stop):
            refusal = Stopped(reason="refused", message=REFUSED, usage=usage, verdicts=verdicts)
            refusal.reply = clean(answer.text)
            raise Stop(refusal)

        event = Answered(
            text=clean(answer.text),
            usage=usage,
            skip_push=bool(answer.skip_push),
            follow_up=clean(answer.follow_up) if answer.follow_up else None,
            cut=stop == "length",
            fitted=fitted,
            detail=attempts.why_a_fallback,
            verdicts=verdicts,
            given=given,
        )
        if ends or toolkit.redactor:
            attempts.correct_deltas(event.text)
            event.ends_conversation = ends and not (answer.tool_calls or event.follow_up)
        if answer.tool_calls:
            call_ids = {*state.call_ids, *(m.call_id for turn in history for m in turn if m.call_id)}
            call_ids.update(state.start.beside.call_ids if state.start.beside else ())
            offered = {s.name: toolkit.tools[s.name] for s in request.tools if s.name in toolkit.tools}
            if state.start.beside:  # A call to a hidden tool is to be blocked, not reported as unknown.
                offered |= {name: tool for name, tool in toolkit.tools.items() if not tool.only_reads}
            event.calls = await check_calls(answer.tool_calls, offered, state, resources, call_ids, event.cut)
        elif spec.output_schema is not None and not event.follow_up:
            from aw_runtime.core.output import read_output

            cut_off = None, "it was cut off at the token limit, so make it shorter"
            event.data, event.misfit = cut_off if event.cut else read_output(event.text, spec.output_schema)
        if answer.reasoning or answer.parts:
            event.origin = attempts.origin or None
            event.reasoning = _with_new_call_ids(answer.reasoning, answer.tool_calls, event.calls)
            event.parts = (
                () if event.skip_push else _with_new_call_ids(answer.parts, answer.tool_calls, event.calls)
            )
    except Exception as error:
        stopped = error if isinstance(error, Stop) else hook_failed(error, usage)
        stopped.event.given = stopped.event.given or given
        raise stopped from None
    return event


async def _ask(
    state: State,
    history: History,
    resources: Resources,
    attempts: Attempts,
    may_end: bool,
) -> tuple[ModelRequest, Given, ModelAnswer, Fitted | None]:
    """Ask the model, with less and less of the history and of the tools' results, until it has room."""
    spec, tools = state.spec, resources.toolkit.tools.values()
    schemas = [tool.schema for tool in tools if not state.start.beside or tool.only_reads]
    if may_end:
        schemas.append(END_CONVERSATION)
    if state.closing:
        schemas = []
    window, fitted = visible_history(state, history, schemas, attempts.origin), None
    chars = state.fitted.result_chars if state.fitted and state.fitted.origin == attempts.origin else None
    smaller = smaller_requests(window, own := own_messages(state), chars)
    while True:
        messages = window.messages + (with_results_cut(own, chars) if chars else own)
        request = ModelRequest(spec.system_prompt, messages, schemas, spec.output_schema, state.holder.steps)
        if resources.toolkit.before_model:
            request = await before_model(request, state, resources)
        given = given_to(request, schemas, state, history)
        if resources.toolkit.before_model and resources.toolkit.redactor:
            await redact_given(given, resources.toolkit.redactor)
        try:
            return request, given, await attempts.answer(request), fitted
        except Stop as stop:
            stop.event.given = given
            raise
        except ContextTooLong as error:
            if (less := next(smaller, None)) is None:
                detail = scrub(str(error))
                stopped = Stopped(
                    reason="context_too_long", message=TOO_LONG, detail=detail, usage=Usage(), given=given
                )
                raise Stop(stopped) from None
            window, chars = less
            fitted = (
                None if isinstance(error, MaybeTooLong) else Fitted(attempts.origin, len(window.turns), chars)
            )


async def _after_model(answer: ModelAnswer, state: State, resources: Resources) -> ModelAnswer:
    before = (answer.text, [call.id for call in answer.tool_calls], answer.reasoning)
    for hook in resources.toolkit.after_model:
        answer = await run_hook(hook, answer, state, resources)
    if (answer.text, [call.id for call in answer.tool_calls], answer.reasoning) != before:
        answer.parts = None  # The parts describe the answer before the hooks changed it.
    return answer


async def _screen(
    answer: ModelAnswer, state: State, resources: Resources, usage: Usage
) -> tuple[ModelAnswer, tuple[Verdict, ...]]:
    """Apply the guardrails, and then redaction. The provider's parts stay, since its reasoning may depend on them."""
    text, toolkit = answer.text, resources.toolkit
    answer, verdicts = await judge(toolkit.outbound, answer, state, resources, usage)
    if toolkit.redactor:
        await redact_answer(answer, toolkit.redactor, state.spec.output_schema is not None)
    if answer.parts and answer.text != text:
        first = next((part for part in answer.parts if part.get("kind") == "text"), None)
        answer.parts = tuple(
            part | {"length": len(clean(answer.text))} if part is first else part
            for part in answer.parts
            if part.get("kind") != "text" or (part is first and answer.text.strip())
        )
    return answer, verdicts


def _with_new_call_ids(
    blocks: tuple[dict[str, Any], ...] | None, given: list[ToolCall], checked: tuple[CheckedCall, ...]
) -> tuple[dict[str, Any], ...]:
    """Give a provider's blocks the new ids of their calls. Two calls may have come with the same id."""
    ids: dict[str, list[str]] = {}
    for call, ours in zip(given, checked, strict=True):
        ids.setdefault(call.id, []).append(ours.call.id)
    kept = []
    for block in jsonable(blocks or ()):
        if not (isinstance(block, dict) and "call_id" in block):
            kept.append(block)
        elif own := ids.get(block["call_id"]):
            kept.append(block | {"call_id": own.pop(0)})
    return tuple(kept)
