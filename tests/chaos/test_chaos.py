import pytest

from tests.chaos.checker import check
from tests.chaos.storm import storm


@pytest.mark.parametrize("slots", [256, 3])
async def test_a_short_storm_breaks_no_promise(tmp_path, slots):
    figures, violations = await storm(tmp_path, dispatches=700, faults=7, seed=1, slots=slots)
    assert {name: count for name, count in violations.items() if count != 0} == {}
    assert figures["writes"] > 700


@pytest.mark.parametrize(("sabotage", "fault"), [("fencing", "stall"), ("intent", "kill")])
async def test_the_checker_notices_a_missing_safeguard(tmp_path, sabotage, fault):
    _, violations = await storm(tmp_path, dispatches=1200, faults=6, seed=1, kinds=[fault], sabotage=sabotage)
    assert violations["writes run twice"] > 0


def test_the_checker_notices_each_broken_promise():
    def ok(turn):
        return {"ok": True, "output": {"reply": turn}}

    sessions = {"a": "s", "b": "s", "c": "t", "d": "t", "unanswered": "u", "unwritten": "v"}
    answers = {
        "a": [ok("1"), ok("9")],
        "b": [ok("2")],
        "c": [ok("1")],
        "d": [ok("1")],
        "unwritten": [ok("1")],
    }
    order = ["a1", "b1", "a2", "b2", "c1", "c2", "c2", "d1", "d2"]
    effects = [{"dispatch": name, "step": int(step), "session": sessions[name]} for name, step in order]
    assert list(check(sessions, answers, effects, 3).values()) == [2, 1, 1, 2, 3]
