"""What a dispatch does with its session's lease, as a table. It needs no server."""

from types import SimpleNamespace

import pytest

from aw_bridge.protocol.requests import Request
from aw_ledger.records import Run
from aw_runtime.core import events as e
from aw_runtime.core.codec import LaterRecord, Unreadable
from aw_runtime.core.fold import fold
from aw_runtime.core.messages import ToolCall
from aw_runtime.core.plan import plan
from aw_runtime.core.resume import Fit
from aw_runtime.core.spec import AgentSpec
from aw_serve.dispatch.rules.decide import Situation, decide
from aw_serve.dispatch.rules.verdicts import PassOn, Refuse


def state_of(*, asks=False, intended=False, parked=False):
    call = e.CheckedCall(ToolCall("c1", "pay", {"amount": 150}), "write", needs_approval=asks)
    events = [
        e.Started(run_id="r", tenant="t", env="e", session_id="s", text="", first=True, spec=AgentSpec()),
        e.Admitted(),
        e.Answered(text="", usage=e.Usage(), calls=(call,)),
        *[e.Intended(call_id="c1")] * intended,
    ]
    return fold([*events, *[plan(fold(events))] * parked])


RUNS = {
    "new": (Run("r", "mine", "1"), None),
    "own": (Run("r", "mine", "1", progress=2), state_of()),
    "own, in doubt": (Run("r", "mine", "1", progress=2), state_of(intended=True)),
    "orphan": (Run("r", "other", "0", progress=2), state_of()),
    "approval": (Run("r", "other", "0", "r-p1", 3), state_of(asks=True, parked=True)),
    "doubt": (Run("r", "other", "0", "r-p1", 3), state_of(intended=True, parked=True)),
    "expired park": (Run("r", "other", "0", "r-p1", 3), None),
    "own, cancelled": (Run("r", "mine", "1", progress=2, cancel=True), state_of()),
}
MESSAGE, APPROVE = None, {"park_id": "r-p1", "approve": True}
DAMAGED, LATER = {"unreadable": Unreadable("?")}, {"unreadable": LaterRecord("?")}
CHANGED = {"fits": {"c1": Fit(fault="it has gone")}}


@pytest.mark.parametrize(
    ("run", "resume", "found", "expected"),
    [
        ("new", MESSAGE, {}, "Start"),
        ("new", MESSAGE, {"agent": "missing"}, "Refuse agent_not_found"),
        ("new", MESSAGE, {"agent": "broken"}, "Refuse invoke_failed"),
        ("new", MESSAGE, DAMAGED, "Discard"),
        ("new", MESSAGE, LATER, "PassOn unreadable"),
        ("new", APPROVE, {}, "Refuse invalid_resume"),
        ("own", MESSAGE, {}, "Recover"),
        ("own", APPROVE, {}, "Recover"),
        ("own", MESSAGE, {"agent": "missing"}, "PassOn agent_missing"),
        ("own", MESSAGE, {"agent": "broken"}, "PassOn agent_missing"),
        ("own", MESSAGE, {"agent": "missing", "late": True}, "Recover"),
        ("own", MESSAGE, {"agent": "broken", "crashes": 5}, "Recover"),
        ("own, cancelled", MESSAGE, {"agent": "missing"}, "Recover"),
        ("own, in doubt", MESSAGE, {}, "Recover"),
        ("own, in doubt", MESSAGE, {"agent": "missing"}, "PassOn agent_missing"),
        ("own", MESSAGE, DAMAGED, "Discard"),
        ("own", MESSAGE, LATER | {"late": True}, "PassOn unreadable"),
        ("orphan", MESSAGE, {}, "CloseOther"),
        ("orphan", APPROVE, {}, "CloseOther"),
        ("orphan", MESSAGE, DAMAGED, "Discard"),
        ("orphan", MESSAGE, LATER, "PassOn unreadable"),
        ("approval", MESSAGE, {}, "Start"),
        ("approval", MESSAGE, {"agent": "missing"}, "Refuse agent_not_found"),
        ("approval", MESSAGE, DAMAGED, "Refuse invoke_failed"),
        ("approval", MESSAGE, LATER, "PassOn unreadable"),
        ("approval", APPROVE, {}, "Resume"),
        ("approval", APPROVE | {"park_id": "r-p0"}, {}, "Refuse invalid_resume"),
        ("approval", APPROVE | {"amount": 80}, {}, "Refuse invalid_resume"),
        ("approval", APPROVE, CHANGED, "Refuse invalid_resume"),
        ("approval", APPROVE | {"approve": False}, CHANGED, "Resume"),
        ("approval", APPROVE, {"agent": "missing"}, "PassOn agent_missing"),
        ("approval", APPROVE, {"crashes": 5}, "Refuse invoke_failed"),
        ("doubt", MESSAGE, {}, "RepeatPark"),
        ("doubt", MESSAGE, {"agent": "missing"}, "RepeatPark"),
        ("doubt", APPROVE, {}, "Refuse invalid_resume"),
        ("doubt", {"park_id": "r-p1", "resolve": {"result": 1}}, CHANGED, "Resume"),
        ("doubt", {"park_id": "r-p1", "resolve": {"retry": True}}, CHANGED, "Refuse invalid_resume"),
        ("expired park", MESSAGE, {}, "CloseOther"),
        ("expired park", APPROVE, {}, "Refuse invalid_resume"),
    ],
    ids=str,
)
def test_decide(run, resume, found, expected):
    request = Request([], target="agent", operation="aw.resume" if resume else "", input=resume)
    decision = decide(SimpleNamespace(id="mine", request=request), Situation(*RUNS[run], **found))
    detail = (
        decision.code
        if isinstance(decision, Refuse)
        else decision.letter.reason
        if isinstance(decision, PassOn)
        else ""
    )
    assert f"{type(decision).__name__} {detail}".strip() == expected
