"""Makes a model's tool calls fit to record, and decides what will become of each."""

import random
import re
import string
from contextlib import suppress
from typing import Any

from aw_runtime.core.approvals import Approval
from aw_runtime.core.arguments import Arguments, all_types, mapped
from aw_runtime.core.events import CheckedCall
from aw_runtime.core.frames import AFTER_HANDOFF, MAX_DEPTH, MAX_TASKS
from aw_runtime.core.keys import may_repeat
from aw_runtime.core.messages import ToolCall
from aw_runtime.core.side_turn import ONLY_READS
from aw_runtime.core.spec import Effect
from aw_runtime.core.state import State
from aw_runtime.core.values import as_text, clean, jsonable, parse_json
from aw_runtime.engine import usercode
from aw_runtime.engine.context import tool_context
from aw_runtime.engine.faults import text_of
from aw_runtime.engine.resources import Resources, Toolkit
from aw_runtime.engine.tool_types import ToolError
from aw_runtime.engine.tools import Tool, provider_name

MAX_CALLS = 128
CUT = (
    "not run: your answer was cut off at the token limit, so none of its calls was made. "
    "Make them again, with less before them or fewer at a time"
)
_MARK = re.compile(r"(?:(?<![A-Za-z])|(?<=%5B)|(?<=\\[nt]))REDACTED_[A-Z]+")
_REDACTED = (
    "not run: its arguments hold [{}], which stands for something that was hidden from you, so the tool "
    "would get that mark and not the real value. Leave it out, or tell the user that this can't be done here"
)
CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")


def read_args(args: Any) -> Any:
    """A call's arguments as plain JSON, or as text if they can't be parsed."""
    try:
        if not isinstance(args, str):
            return {} if args is None else jsonable(args)
        value = parse_json(clean(args)) if args.strip() else None
    except ValueError:
        return args if isinstance(args, str) else "(unreadable)"
    if isinstance(value, str):  # Some servers encode them twice.
        return read_args(value)
    return {} if value is None else value


async def check_calls(
    calls: list[ToolCall],
    offered: dict[str, Tool],
    state: State,
    resources: Resources,
    taken: set[str],
    cut: bool,
) -> tuple[CheckedCall, ...]:
    """Check an answer's calls, and give each an id that isn't `taken` and a name that providers accept.

    If any call needs approval, the calls that the approver will be shown get their whole arguments.
    """
    checked: list[CheckedCall] = []
    handed_off = False
    for index, given in enumerate(calls):
        args = read_args(given.args)
        call = ToolCall(
            _own_id(given.id, taken), provider_name(given.name), args if isinstance(args, dict) else {}
        )
        if cut:
            checked.append(CheckedCall(call, error=CUT, cut=True))
            continue
        if handed_off:
            checked.append(CheckedCall(call, error=AFTER_HANDOFF, blocked=True))
            continue
        tool = offered.get(given.name)
        try:
            if index >= MAX_CALLS:
                raise ToolError(f"not run: one answer may make at most {MAX_CALLS} calls")
            if tool is None:
                raise ToolError(f"there is no such tool; the tools are: {', '.join(offered) or 'none'}")
            if not isinstance(args, dict):
                raise ToolError(f"the arguments must be a JSON object, not: {args!s:.200}")
            if tool.agent and not tool.hands_off and len(state.callers) >= MAX_DEPTH:
                raise ToolError(
                    f"not run: agents may ask each other only {MAX_DEPTH} deep, so do this yourself"
                )
            if tool.agent and not tool.hands_off and state.tasks >= MAX_TASKS:
                raise ToolError(f"not run: one turn may give out only {MAX_TASKS} tasks, so answer now")
            parsed = _parse(tool, call)
        except ToolError as error:
            checked.append(CheckedCall(call, error=clean(text_of(error))))
            continue
        if reason := redaction_mark_error(tool.effect, call.args, resources.toolkit):
            checked.append(CheckedCall(call, error=reason, blocked=True))
            continue
        barred = bool(state.start.beside) and not tool.only_reads
        approval = not barred and await needs_approval(tool, call, parsed, state, resources.deps)
        if barred or (approval and state.start.beside):
            checked.append(CheckedCall(call, error=ONLY_READS, blocked=True))
            continue
        checked.append(
            CheckedCall(call, tool.effect, bool(approval), tool.ends_turn, withdraws=tool.withdraws)
        )
        checked[-1].approval = approval if isinstance(approval, Approval) else None
        checked[-1].has_check, checked[-1].transfers = bool(tool.check), tool.transfers
        checked[-1].shown = tool.shown and not state.guards_result(tool.ends_turn)
        checked[-1].agent, checked[-1].hands_off = tool.agent, tool.hands_off
        handed_off = tool.hands_off
    if any(each.needs_approval for each in checked):
        for each in (each for each in checked if each.needs_approval or each.effect != "read"):
            tool = offered[each.call.name]
            each.args, each.schema = tool.arguments(each.call.args), tool.schema.parameters
    return tuple(checked)


async def needs_approval(
    tool: Tool, call: ToolCall, parsed: dict[str, Any], state: State, deps: Any
) -> Approval | bool:
    """A call that may repeat an earlier one needs a member of staff, whatever its rule says."""
    rule = tool.approval
    asked = await usercode.call(rule, parsed, tool_context(state, deps, call)) if callable(rule) else rule
    doubted = call.name in state.unsure or (tool.effect == "write" and may_repeat(state, call))
    if isinstance(asked, Approval) and not (doubted and asked.by == "customer"):
        return asked
    return doubted or bool(asked)


def redaction_mark_error(effect: Effect, args: dict[str, Any], toolkit: Toolkit) -> str | None:
    """Why a call isn't made, if it would write a redaction's mark in place of the real value."""
    masks = toolkit.redactor or toolkit.inbound or toolkit.outbound
    found = effect != "read" and masks and _MARK.search(as_text(args))
    return _REDACTED.format(found[0]) if found else None


def _own_id(call_id: str, taken: set[str]) -> str:
    while call_id in taken or not CALL_ID.fullmatch(call_id):
        # Mistral takes only ids of nine letters and digits.
        call_id = "".join(random.choices(string.ascii_letters + string.digits, k=9))
    taken.add(call_id)
    return call_id


def _parse(tool: Tool, call: ToolCall) -> dict[str, Any]:
    """Parse a call's arguments. If they don't fit the tool, and decoding JSON text in them helps, repair the call."""
    try:
        return tool.parse(call.args)
    except ToolError:
        schema = tool.schema.parameters
        if (mended := mapped(call.args, schema, schema, _decoded)) == call.args:
            raise
    parsed = tool.parse(mended)
    call.args = mended
    return parsed


def _decoded(value: Any, choices: list[Arguments]) -> Any:
    """Some servers send a list or an object as JSON text. Read it, wherever the schema has no place for text."""
    if isinstance(value, str) and not all_types(choices) & {"string", None}:
        with suppress(ValueError):
            return parse_json(value)
    return value
