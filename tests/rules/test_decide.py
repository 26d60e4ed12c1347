"""What a dispatch does with its session's lease, as a table."""

import pytest

from aw_ledger.records import Run
from aw_runtime.core.codec import LaterRecord, Unreadable
from aw_runtime.core.resume import Fit
from aw_serve.dispatch.rules.decide import Situation, decide
from aw_serve.dispatch.rules.verdicts import PassOn, Refuse
from tests.rules import given
from tests.rules.given import INTENDED

MINE = given.dispatch(dispatch_id="mine").id
RUNS = {
    "new": (Run("r", MINE, "1"), None),
    "own": (Run("r", MINE, "1", progress=2), given.run()),
    "own, in doubt": (Run("r", MINE, "1", progress=2), given.run(INTENDED)),
    "orphan": (Run("r", "other", "0", progress=2), given.run()),
    "approval": (Run("r", "other", "0", "r-p1", 3), given.run(asks=True, parked=True)),
    "doubt": (Run("r", "other", "0", "r-p1", 3), given.run(INTENDED, parked=True)),
    "expired park": (Run("r", "other", "0", "r-p1", 3), None),
    "own, cancelled": (Run("r", MINE, "1", progress=2, cancel=""), given.run()),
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
    dispatch = given.dispatch(dispatch_id="mine", operation="aw.resume" if resume else "", input=resume)
    decision = decide(dispatch, Situation(*RUNS[run], **found))
    detail = (
        decision.code
        if isinstance(decision, Refuse)
        else decision.letter.reason
        if isinstance(decision, PassOn)
        else ""
    )
    assert f"{type(decision).__name__} {detail}".strip() == expected
