"""Which refusals are kept in the record, and as what journal."""

from typing import Any, NamedTuple

from aw_bridge.protocol.outcomes import Reply
from aw_runtime.core.events import Ended, Event, Requester, Started, Stopped
from aw_runtime.core.spec import AgentSpec
from aw_runtime.core.values import clean, loggable
from aw_serve.dispatch.rules.identity import Dispatch
from aw_serve.dispatch.rules.responses import error_in
from aw_serve.dispatch.rules.settle import Settled

_NAME_LETTERS = 128


def is_refusal(dispatch: Dispatch, settled: Settled) -> bool:
    """Whether a message, as against a resume or an operation, was answered with an error and had no run."""
    request, reply = dispatch.request, settled.outcome
    if not isinstance(reply, Reply) or reply.replayed or settled.report.run_id or dispatch.is_operation:
        return False
    if (
        dispatch.resumes
        or dispatch.is_staff_act
        or not (request.tenant and request.env)
        or not (error := error_in(reply.body))
    ):
        return False
    another_copy_runs = error["code"] == "timeout" and not error["retryable"]
    return error["code"] != "cancelled" and not another_copy_runs


class Words(NamedTuple):
    """What a refusal keeps of its sender's text."""

    text: str
    user_id: Any
    message: str
    """The error's, which may quote the request."""


def words_in(dispatch: Dispatch, settled: Settled) -> Words:
    user_id = dispatch.given["user_id"] if dispatch.user else None
    return Words(clean(dispatch.request.text), user_id, error_in(settled.reply.body)["message"])


def withheld(words: Words) -> Words:
    return Words("(Withheld, since it couldn't be redacted.)", None, loggable(words.message))


def events_of_refusal(
    dispatch: Dispatch, run_id: str, settled: Settled, words: Words, at: float
) -> list[Event]:
    request, error = dispatch.request, error_in(settled.reply.body)
    started = Started(
        at=at,
        run_id=run_id,
        tenant=request.tenant,
        env=request.env,
        session_id=dispatch.session_id,
        text=words.text,
        input={"user_id": words.user_id},
        first=False,
        spec=AgentSpec(agent_id=request.target[:_NAME_LETTERS] or "-"),
        requester=Requester(dispatch_id=request.dispatch_id or None),
        user=dispatch.user or None,
        position=dispatch.origin,
    )
    stopped = Stopped(
        at=at, reason="error", message=words.message, transient=error["retryable"], refusal=error["code"]
    )
    return [started, stopped, Ended(at=at, reason="error")]
