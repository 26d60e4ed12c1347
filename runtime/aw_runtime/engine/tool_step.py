"""Makes one tool call, and says what came of it."""

import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from aw_runtime.core.arguments import Arguments, with_shown_defaults
from aw_runtime.core.events import CheckedCall, ToolEnded, ToolLost, Waiting
from aw_runtime.core.keys import fingerprint
from aw_runtime.core.messages import ToolCall
from aw_runtime.core.resume import Fit
from aw_runtime.core.side_turn import ONLY_READS
from aw_runtime.core.state import PendingCall, State
from aw_runtime.core.tokens import without_tokens
from aw_runtime.core.values import clean, salvage
from aw_runtime.engine import usercode
from aw_runtime.engine.calls import redaction_mark_error
from aw_runtime.engine.context import tool_context
from aw_runtime.engine.faults import describe, text_of
from aw_runtime.engine.redaction import redact_detail
from aw_runtime.engine.resources import Resources, Toolkit
from aw_runtime.engine.results import screen_end
from aw_runtime.engine.timeouts import Timeout
from aw_runtime.engine.tool_types import ToolContext, ToolError, UnsureError, Wait
from aw_runtime.engine.tools import Tool

_UNSURE = (
    "The action may have happened all the same. Find out before you try again: another call to this tool in this turn, "
    "or this same call later, will wait for a person's approval."
)
_NOT_FOUND, _NO_CHECK = "The tool's check found nothing.", "The tool no longer has a check."


def fits(state: State, toolkit: Toolkit) -> dict[str, Fit]:
    """Whether today's tools can make each call that has yet to end, by call id."""
    return {p.checked.call.id: _fit(p, toolkit) for p in state.batch if not p.outcome}


def _fit(pending: PendingCall, toolkit: Toolkit) -> Fit:
    tool, fault = toolkit.tools.get(pending.checked.call.name), None
    if tool is None:
        return Fit(fault="the agent no longer has that tool")
    try:
        _arguments(tool, pending.args)
    except ValueError:
        fault = "the tool no longer takes those arguments"
    if not _same_effect(pending, tool):
        fault = f"the tool's effect was `{pending.checked.effect}`, and is now `{tool.effect}`"
    return Fit(tool.schema.parameters, fault, partial(_arguments, tool))


def _arguments(tool: Tool, args: Arguments) -> Arguments:
    try:
        return tool.arguments(args)
    except ToolError as error:
        raise ValueError(clean(text_of(error))) from None


def arguments_for(checked: CheckedCall, tool: Tool) -> Arguments:
    """What to call the tool with, so that it gets what an approver was shown though its defaults have changed."""
    written: Arguments = checked.call.args
    if (shown := checked.args) is None:
        return written
    with suppress(ToolError):
        if tool.fill_defaults:
            return dict(with_shown_defaults(written, shown, tool.fill_defaults(written)))
    return shown


def fingerprint_of(checked: CheckedCall, tool: Tool) -> str | None:
    """A digest that is the same for calls that give the tool the same arguments, however the model wrote them."""
    with suppress(ToolError):
        return fingerprint(replace(checked.call, args=tool.arguments(arguments_for(checked, tool))))
    return None


def _same_effect(pending: PendingCall, tool: Tool) -> bool:
    return tool.agent == pending.checked.agent and tool.effect == (
        "idempotent" if pending.intent and pending.intent.idempotent else pending.checked.effect
    )


def refusal(pending: PendingCall, resources: Resources) -> ToolEnded | None:
    """The result of a call that can't be made."""
    call = pending.checked.call
    error, tool = pending.checked.error, resources.toolkit.tools.get(call.name)
    if not error and not (tool and _same_effect(pending, tool)):
        error = "not run: the tool was changed or removed after this call was planned"
    blocked = pending.checked.cut or pending.checked.blocked
    if not error and (error := redaction_mark_error(pending.checked.effect, pending.args, resources.toolkit)):
        blocked = True  # An approver's edit has put the mark there.
    if not error:
        return None
    status: Literal["blocked", "error"] = "blocked" if blocked else "error"
    return ToolEnded(call_id=call.id, status=status, result=error, unsettled=pending.intended)


def _context_for_tool(state: State, deps: Any, call: ToolCall) -> ToolContext:
    context = tool_context(state, deps, call)
    context.secrets = state.secrets
    return context


async def call_tool(
    checked: CheckedCall, state: State, resources: Resources
) -> ToolEnded | ToolLost | Waiting:
    """Call a tool, and return the event to record. If a hook or a redaction fails, raises Stop with the call's end."""
    call, limits, toolkit = checked.call, state.spec.limits, resources.toolkit
    if toolkit.stand_in and (given := await toolkit.stand_in(checked, state, resources)):
        return given
    tool = toolkit.tools[call.name]
    event: ToolEnded | ToolLost | Waiting
    began = time.monotonic()
    may_have_acted, repeatable = [True], checked.effect == "idempotent"
    try:
        async with Timeout.after(limits.tool_timeout) as timer:
            deps = resources.memory if call.name in toolkit.memory_tools else resources.deps
            context = partial(_context_for_tool, state, deps, call)
            result = await tool.invoke(
                tool.parse(arguments_for(checked, tool)), context, may_have_acted.append
            )
        if not isinstance(result, Wait):
            with usercode.no_exit():
                event = ToolEnded(call_id=call.id, result=salvage(result))
        elif state.start.beside:
            event = ToolEnded(call_id=call.id, status="blocked", result=ONLY_READS)
        else:
            event = Waiting(call_id=call.id, timeout=result.timeout)
    except ToolError as error:
        unsure = isinstance(error, UnsureError) and checked.effect == "write"
        text = without_tokens(clean(text_of(error)))
        event = ToolEnded(call_id=call.id, status="error", result=text, unsure=unsure)
        # An attempt that never reached the tool says nothing of an earlier one.
        event.unsettled = repeatable and (isinstance(error, UnsureError) or not may_have_acted[-1])
    except Exception as error:
        if timer.expired:
            shown = detail = f"timed out after {limits.tool_timeout:g} s"
        else:
            shown, detail = type(error).__name__, describe(error, state.secrets.mask)
        detail = await redact_detail(detail, toolkit.redactor) if toolkit.redactor else detail
        if checked.effect == "write" and may_have_acted[-1]:
            event = ToolLost(call_id=call.id, detail=detail)
        else:
            event = ToolEnded(call_id=call.id, status="error", result=shown, detail=detail)
            event.unsettled = repeatable
    event.duration_ms = int((time.monotonic() - began) * 1000)
    if isinstance(event, ToolEnded) and event.status != "blocked" and not event.detail:
        await screen_end(event, call, state, resources)
        if event.unsure:
            event.result += f"\n{_UNSURE}"
    return event


async def check_write(checked: CheckedCall, state: State, resources: Resources) -> ToolEnded | ToolLost:
    """Ask a tool's `check` about its write, which is in doubt. If a hook or a redaction fails, raises Stop."""
    call, toolkit, began = checked.call, resources.toolkit, time.monotonic()
    event: ToolEnded | ToolLost = ToolLost(call_id=call.id, detail=_NOT_FOUND, check=_NOT_FOUND)
    try:
        async with Timeout.after(state.spec.limits.tool_timeout) as timer:
            if not ((tool := toolkit.tools.get(call.name)) and tool.check):
                return ToolLost(call_id=call.id, detail=_NO_CHECK, check=_NO_CHECK)
            context = partial(_context_for_tool, state, resources.deps, call)
            found = await tool.check(tool.parse(arguments_for(checked, tool)), context, lambda _: None)
        if found is not None:
            with usercode.no_exit():
                event = ToolEnded(call_id=call.id, result=salvage(found), by_check=True)
    except Exception as error:
        said = (
            "The tool's check timed out."
            if timer.expired
            else f"The tool's check raised {type(error).__name__}."
        )
        detail = f"{said} {describe(error, state.secrets.mask)}"
        detail = await redact_detail(detail, toolkit.redactor) if toolkit.redactor else detail
        event = ToolLost(call_id=call.id, detail=detail, check=said)
    event.duration_ms = int((time.monotonic() - began) * 1000)
    if isinstance(event, ToolEnded):
        await screen_end(event, call, state, resources)
    return event
