"""Dispatches and runs for the rules' tables. Loop time and the wall clock both start at `NOW`."""

import json

from aw_bridge.protocol.outcomes import Redeliver
from aw_bridge.protocol.requests import Request
from aw_runtime.core import events as e
from aw_runtime.core.fold import fold
from aw_runtime.core.messages import ToolCall
from aw_runtime.core.plan import plan
from aw_runtime.core.spec import AgentSpec
from aw_serve.dispatch.rules.identity import CORE, STREAM, TIMERS, Dispatch

NOW = 1_800_000_000
SOURCES = {"stream": STREAM, "core": CORE, "timer": TIMERS}


def position(seconds=0):
    return f"{(NOW + seconds) * 10**9}-1"


def dispatch(source="stream", *, left=None, at=0, fence=1, recalled=False, **request):
    """`left` is the seconds until its deadline, and `at` when it was sent."""
    deadline = {} if left is None else {"deadline": NOW + left}
    return Dispatch(
        request=Request([], **{"target": "agent", "deadline_ms": left and 10_000} | request),
        source=SOURCES[source],
        position=position(at),
        arrived=NOW,
        fence=fence,
        recalled=recalled,
        shared_subject=b"responses",
        **deadline,
    )


def run(*then, asks=False, parked=False, requester=None):
    """A run whose model has asked for a write."""
    call = e.CheckedCall(ToolCall("c1", "pay", {"amount": 150}), "write", needs_approval=asks)
    about = {"tenant": "t", "env": "e", "session_id": "s", "text": "", "requester": requester}
    events = [
        e.Started(run_id="r", first=True, spec=AgentSpec(), **about),
        e.Admitted(),
        e.Answered(text="", usage=e.Usage(), calls=(call,)),
        *then,
    ]
    return fold([*events, *[plan(fold(events))] * parked])


def bare_run(*then, **about):
    about |= {"tenant": "t", "env": "e", "session_id": "s", "text": ""}
    return fold([e.Started(run_id="r", first=False, spec=AgentSpec(), **about), *then])


def run_that_called(beside=None, **kind):
    """A run that has ended, after one call of a tool of ours that only reads."""
    call, usage = e.CheckedCall(ToolCall("c1", "own", {}), **kind), e.Usage()
    steps = [e.Admitted(), e.Answered(text="", usage=usage, calls=(call,)), e.ToolEnded(call_id="c1")]
    return bare_run(*steps, *[e.Answered(text="Done.", usage=usage)] * (not call.transfers), beside=beside)


INTENDED, PAID = e.Intended(call_id="c1"), e.ToolEnded(call_id="c1", status="ok", result="paid")


def told(settled):
    """What the caller is told and what letter is left, as in "timeout retryable, expired letter"."""
    outcome = settled.outcome
    if isinstance(outcome, Redeliver):
        said = f"back in {outcome.delay:g}"
    else:
        error = json.loads(outcome.body).get("error", {"code": "ok"})
        said = error["code"] + " retryable" * bool(error.get("retryable"))
    letter = outcome.letter
    return said + (f", {letter.reason} letter{' that needs force' * letter.wrote}" if letter else "")
