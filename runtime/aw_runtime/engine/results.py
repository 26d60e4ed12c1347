"""Makes a call's result fit to record, whether its tool returned it or it came later."""

import re
from dataclasses import replace
from typing import Any

from aw_runtime.core.batch import WITHHELD
from aw_runtime.core.events import Completed, Resumed, ToolEnded
from aw_runtime.core.keys import user_of
from aw_runtime.core.messages import ToolCall
from aw_runtime.core.resume import InvalidResume, other_fields
from aw_runtime.core.secrets import Secrets
from aw_runtime.core.state import State
from aw_runtime.core.stops import Stop
from aw_runtime.core.tokens import without_tokens
from aw_runtime.core.values import as_text, parse_json, salvage, shorten
from aw_runtime.engine.hooks import Rejected, after_tool, hook_failed
from aw_runtime.engine.redaction import redact_input
from aw_runtime.engine.resources import Resources
from aw_runtime.engine.timeouts import Timeout

_ONLY_A_MARK = re.compile(r"\[REDACTED_\w+\]")


class ScreeningFailed(InvalidResume):
    """A hook or a redaction broke, so the same input may work another time."""


async def screen_result(
    call: ToolCall, result: Any, state: State, resources: Resources, *, failed: bool = False
) -> Any:
    """Run the hooks on a plain JSON result, redact it, mask it, and only then cut it: half a secret can't be found.

    The request's secrets are masked last, since a customer may choose them, and so could hide text from the others.
    """
    toolkit, limits, secrets = resources.toolkit, state.spec.limits, state.secrets
    if toolkit.after_tool or toolkit.redactor:
        async with Timeout.after(limits.tool_timeout):
            result = result if failed else await after_tool(call, result, state, resources)
            result = await toolkit.redactor.redact(result) if toolkit.redactor else result
            if toolkit.redactor and secrets:  # The redaction may have changed a part of one.
                changed = await toolkit.redactor.redact([*secrets.values()])
                result = Secrets({rest: rest for rest in changed if not _ONLY_A_MARK.fullmatch(rest)}).mask(
                    result
                )
    return shorten(secrets.mask(result), limits.max_tool_output_chars)


async def screen_end(event: ToolEnded, call: ToolCall, state: State, resources: Resources) -> None:
    """Screen an ended call's result. If a hook or a redaction fails, raises Stop with the result withheld."""
    try:
        event.result = await screen_result(call, event.result, state, resources, failed=event.status != "ok")
    except Exception as error:
        event.result, event.withheld = WITHHELD, True
        stopped, mask = hook_failed(error).event, state.secrets.mask
        raise Stop(
            replace(stopped, message=mask(stopped.message), detail=mask(stopped.detail)), after=event
        ) from None


async def screen_resume(event: Resumed | Completed, given: Any, state: State, resources: Resources) -> None:
    """Screen the event that was made from a resume's or a completion's input, or raise InvalidResume."""
    try:
        if resources.toolkit.redactor or resources.toolkit.after_tool:
            await _screen_resume(event, given, state, resources)
    except Rejected:
        raise InvalidResume("A hook refused it. The run is still parked.") from None
    except Exception as error:
        raise ScreeningFailed(
            f"The agent failed on it ({type(error).__name__}). The run is still parked."
        ) from None


async def _screen_resume(event: Resumed | Completed, given: Any, state: State, resources: Resources) -> None:
    redactor = resources.toolkit.redactor
    if isinstance(event, Resumed):
        scope = state.start.tenant, state.start.env
        if state.in_doubt and not event.retry:
            call = state.in_doubt.checked.call
            event.result = await screen_result(call, salvage(given["resolve"]["result"]), state, resources)
        if redactor:
            event.reason = await redactor.redact(event.reason)
            if other := other_fields(given, event):
                user = user_of(*scope, other)
                other = await redact_input(other, redactor, None, ())
                if user:  # No tool gets this id, so a digest will do.
                    other.pop("user_id", None)
                    other["user_id"] = user
                event.other = shorten(other, state.spec.limits.max_tool_output_chars)
    elif not event.timed_out:
        call, failed = state.pending(event.call_id).checked.call, event.error is not None
        found = parse_json(without_tokens(as_text([salvage(given["error" if failed else "result"])])))[0]
        found = await screen_result(call, found, state, resources, failed=failed)
        event.result, event.error = (None, as_text(found)) if failed else (found, None)
