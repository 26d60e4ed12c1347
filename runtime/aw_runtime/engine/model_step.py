"""Makes one model call, with its hooks and retries. It returns the event to record, or raises Stop."""

import asyncio
import random
import re
import time
from collections.abc import Callable
from copy import deepcopy
from typing import Any

from aw_runtime.core.events import Answered, CheckedCall, Progress, Stop, Stopped, Usage
from aw_runtime.core.messages import ModelAnswer, ModelError, ModelRequest, ToolCall
from aw_runtime.core.state import State
from aw_runtime.core.values import clean, jsonable, parse_json
from aw_runtime.engine import usercode
from aw_runtime.engine.context import History, tool_context, visible_messages
from aw_runtime.engine.faults import describe, scrub, text_of
from aw_runtime.engine.hooks import hook_failed, run_hook
from aw_runtime.engine.pricing import cost_usd
from aw_runtime.engine.resources import Resources
from aw_runtime.engine.tools import Tool, ToolError, provider_name

MAX_CALLS = 128
MAX_BACKOFF = 30
PROVIDER_FAILED = "The assistant is unavailable right now. Please try again later."
_CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")


async def call_model(
    state: State,
    history: History,
    resources: Resources,
    *,
    call_ids: set[str],
    notify: Callable[[Progress], None],
    stream: bool,
    ends: float,
) -> Answered:
    """`call_ids` starts empty, and is kept from step to step so that none has to search the history."""
    spec, toolkit = state.start.spec, resources.toolkit
    schemas = [tool.schema for tool in toolkit.tools.values()]
    messages = visible_messages(state, history, schemas)
    request = ModelRequest(spec.system_prompt, messages, schemas, spec.output_schema, state.iterations)
    usage = None
    try:
        offered = toolkit.tools
        if toolkit.before_model:
            request = deepcopy(request)
            for hook in toolkit.before_model:
                request = await run_hook(hook, request, state, resources)
            offered = {s.name: offered[s.name] for s in request.tools if s.name in offered}

        began = time.monotonic()
        answer = await _complete(state, resources, request, notify, stream and not toolkit.after_model, ends)
        cost = cost_usd(spec, answer.tokens_in, answer.tokens_out)
        usage = Usage(answer.tokens_in, answer.tokens_out, cost, int((time.monotonic() - began) * 1000))

        if answer.tool_calls:
            answer.tool_calls = [ToolCall(c.id, c.name, _read_args(c.args)) for c in answer.tool_calls]
        for hook in toolkit.after_model:
            answer = await run_hook(hook, answer, state, resources)

        event = Answered(
            text=clean(answer.text),
            usage=usage,
            reasoning=tuple(jsonable(answer.reasoning)) if answer.reasoning else None,
            skip_push=bool(answer.skip_push),
            follow_up=clean(answer.follow_up) if answer.follow_up else None,
        )
        if answer.tool_calls:
            if not call_ids:
                call_ids.update(m.call_id for turn in (*history, state.messages) for m in turn if m.call_id)
            event.calls = await _check_calls(answer.tool_calls, offered, state, call_ids, resources)
        elif spec.output_schema is not None and not event.follow_up:
            from aw_runtime.core.output import read_output

            event.data, event.misfit = read_output(event.text, spec.output_schema)
    except Stop:
        raise
    except Exception as error:
        raise hook_failed(error, usage) from None
    return event


async def _complete(
    state: State,
    resources: Resources,
    request: ModelRequest,
    notify: Callable[[Progress], None],
    stream: bool,
    ends: float,
) -> ModelAnswer:
    limits = state.start.spec.limits
    on_text = (lambda text: notify(Progress("model.delta", clean(text)))) if stream else None
    attempts, backoff = 0, limits.llm_retry_backoff / 1000
    while True:
        attempts += 1
        notify(Progress("model.started"))
        try:
            return await resources.model.complete(request, on_text)
        except ModelError as error:
            detail, retryable, retry_after = scrub(str(error)), error.retryable, error.retry_after
        except Exception as error:
            detail, retryable, retry_after = describe(error), False, None
        delay = max(retry_after or 0, backoff * random.uniform(0.5, 1))
        in_time = asyncio.get_running_loop().time() + delay < ends
        if not (retryable and attempts < limits.llm_retry_attempts and in_time):
            message = limits.provider_failure_message or PROVIDER_FAILED
            detail += f" (attempt {attempts})"
            raise Stop(
                Stopped(reason="error", message=message, transient=retryable, detail=detail, usage=Usage())
            )
        await asyncio.sleep(delay)
        backoff = min(backoff * 2, MAX_BACKOFF)


def _read_args(args: Any) -> Any:
    """Plain JSON if it can be had, and otherwise text."""
    try:
        if isinstance(args, str):
            return parse_json(args) if args.strip() else {}
        return {} if args is None else jsonable(args)
    except ValueError:
        return args if isinstance(args, str) else "(unreadable)"


async def _check_calls(
    calls: list[ToolCall], offered: dict[str, Tool], state: State, taken: set[str], resources: Resources
) -> tuple[CheckedCall, ...]:
    """Give each call an id and a name that providers accept, and decide what will become of it."""
    checked = []
    for index, given in enumerate(calls):
        call_id = given.id
        if not _CALL_ID.fullmatch(call_id):
            call_id = f"call_{state.start.run_id[-8:]}_{state.iterations}_{index}"
        while call_id in taken:
            call_id = f"call_{random.getrandbits(48):012x}"
        taken.add(call_id)
        args = _read_args(given.args)
        call = ToolCall(call_id, provider_name(given.name), args if isinstance(args, dict) else {})
        tool = offered.get(given.name)
        try:
            if index >= MAX_CALLS:
                raise ToolError(f"not run: one answer may make at most {MAX_CALLS} calls")
            if tool is None:
                raise ToolError(f"there is no such tool; the tools are: {', '.join(offered) or 'none'}")
            if not isinstance(args, dict):
                raise ToolError(f"the arguments must be a JSON object, not: {args!s:.200}")
            parsed = tool.parse(args)
        except ToolError as error:
            checked.append(CheckedCall(call, error=clean(text_of(error))))
            continue
        approval = tool.approval
        if callable(approval):
            approval = await usercode.call(approval, parsed, tool_context(state, resources.deps, call))
        schema = tool.schema.parameters if approval else None
        checked.append(CheckedCall(call, tool.effect, bool(approval), tool.ends_turn, schema=schema))
    return tuple(checked)
