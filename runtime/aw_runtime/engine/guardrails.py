"""Puts the user's text, and what the agent says, to the guardrails."""

from collections.abc import Sequence
from typing import Literal, TypeVar

from aw_runtime.core.events import Admitted, Guarded, Stopped, Usage, Verdict
from aw_runtime.core.messages import ModelAnswer
from aw_runtime.core.state import State
from aw_runtime.core.stops import Stop
from aw_runtime.core.values import as_text, clean
from aw_runtime.engine.faults import text_of
from aw_runtime.engine.hooks import Rejected, hook_failed, run_hook
from aw_runtime.engine.parts import Guardrail
from aw_runtime.engine.resources import Resources

DENIED = "That can't be discussed here."
Said = TypeVar("Said", str, ModelAnswer)


async def admit(state: State, resources: Resources) -> Admitted:
    """Put the message to the guardrails, and then to the `on_user_message` hooks."""
    text = given = state.message
    toolkit = resources.toolkit
    try:
        if toolkit.redactor and state.asked_by:  # A task is a call's argument, and so has been left alone.
            text = await toolkit.redactor.redact(text)
        text, verdicts = await judge(toolkit.inbound, text, state, resources)
        for hook in toolkit.on_user_message:
            text = clean(await run_hook(hook, text, state, resources))
        if toolkit.redactor and text != given:
            text = await toolkit.redactor.redact(text)
    except Stop:
        raise
    except Exception as error:
        raise hook_failed(error) from None
    return Admitted(text=None if text == given else clean(text), verdicts=verdicts)


async def guard_reply(state: State, resources: Resources) -> Guarded:
    assert state.pending_reply
    text = as_text(result := state.pending_reply.result)
    answer, verdicts = await judge(resources.toolkit.outbound, ModelAnswer(text), state, resources)
    event = Guarded(text=None if answer.text == text else clean(answer.text), verdicts=verdicts)
    if (schema := state.spec.output_schema) is not None:
        from aw_runtime.core.output import misfit, read_output

        try:
            event.data, event.misfit = read_output(clean(answer.text), schema)
            if event.misfit and isinstance(result, str) and not misfit(clean(answer.text), schema):
                event.data, event.misfit = clean(answer.text), None
        except Exception as error:  # The schema has a $ref that leads nowhere.
            raise hook_failed(error) from None
    return event


async def judge(
    guardrails: Sequence[Guardrail],
    said: Said,
    state: State,
    resources: Resources,
    usage: Usage | None = None,
) -> tuple[Said, tuple[Verdict, ...]]:
    """Run the guardrails. Raises Stop for a denial, and for a guardrail that fails, even if it only monitors."""
    direction: Literal["inbound", "outbound"] = "inbound" if isinstance(said, str) else "outbound"
    verdicts: list[Verdict] = []
    for guardrail in guardrails:
        before = _text(said)
        try:
            said = await run_hook(guardrail.hook, said, state, resources, guardrail.config)
            if not isinstance(_text(said), str):
                raise TypeError(f"{guardrail.cap_id} must leave the answer's text a str")
        except Rejected as denial:
            verdicts.append(
                Verdict(guardrail.cap_id, direction, "denied" if guardrail.enforced else "monitored")
            )
            if guardrail.enforced:
                message = clean(text_of(denial)) or DENIED
                stop = Stopped(reason="guardrail_denied", message=message, reply=message)
                stop.detail, stop.usage, stop.verdicts = f"by {guardrail.cap_id}", usage, tuple(verdicts)
                raise Stop(stop) from None
        except Exception as error:
            failed = hook_failed(error, usage)
            failed.event.verdicts = tuple(verdicts)
            raise failed from None
        if _text(said) != before:
            verdicts.append(Verdict(guardrail.cap_id, direction, "rewrote"))
    return said, tuple(verdicts)


def _text(said: str | ModelAnswer) -> str:
    return said if isinstance(said, str) else said.text
