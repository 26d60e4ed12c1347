"""What a dispatch does until it has its session's lease, as tables."""

from dataclasses import replace

import pytest

from aw_bridge.protocol.outcomes import Abandon
from aw_ledger.records import Held, Stored, Wait
from aw_serve.dispatch.rules import admit
from aw_serve.dispatch.rules.admit import AskAgain, Circumstances, Unrecorded, WaitHere
from aw_serve.dispatch.rules.verdicts import OutOfTime, Overdue, PutBack, Refuse
from aw_serve.dispatch.rules.writes import MAYBE
from tests.rules.given import NOW, dispatch

STORED = Stored(b"{}", "1")
STREAM, CORE, TIMER = dispatch(), dispatch("core"), dispatch("timer")
SECOND, BEHIND_ASIDE, RECOVERING = (
    Wait(False, 1),
    Wait(False, 1, behind_aside=True),
    Wait(False, 0, recovers=True),
)


def short(step):
    if isinstance(step, PutBack):
        return PutBack(round(step.delay, 2))
    return step.code if isinstance(step, Refuse) else step


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({}, None),
        ({"fault": "The body isn't JSON."}, "invalid_request"),
        ({"operation": "aw.complete", "input": {"token": "made up"}}, "invalid_resume"),
        ({"operation": "aw.cancel", "input": {}}, None),
        ({"operation": "aw.cancel", "input": {"run_id": "made up"}}, "not_found"),
        ({"operation": "aw.cancel", "input": {"run_id": f"{'a' * 24}-{'b' * 12}"}}, None),
    ],
    ids=str,
)
def test_a_request_that_is_malformed(asked, expected):
    assert short(admit.malformed(dispatch(**asked))) == expected


@pytest.mark.parametrize(
    ("given", "answer", "here", "expected"),
    [
        (STREAM, STORED, {}, STORED),
        (STREAM, "forgotten", {}, "cancelled"),
        (STREAM, "stale", {}, Abandon()),
        (dispatch(recalled=True), "stale", {}, Abandon()),
        (dispatch(recalled=True, left=5), "stale", {}, PutBack(4.4)),
        (STREAM, Held(3), {}, PutBack(3)),
        (STREAM, Held(300), {}, PutBack(15)),
        (CORE, Held(3), {}, AskAgain(1)),
        (STREAM, "full", {}, "session_busy"),
        (STREAM, "full", {"can_set_aside": True}, SECOND),
        (STREAM, "full", {"can_set_aside": True, "has_slot": True}, "session_busy"),
        (TIMER, "full", {}, PutBack(1)),
    ],
)
def test_a_dispatch_that_the_ledger_turns_away(given, answer, here, expected):
    assert short(admit.when_turned_away(given, answer, Circumstances(now=NOW, **here))) == expected


@pytest.mark.parametrize(
    ("given", "wait", "ready", "here", "expected"),
    [
        (STREAM, SECOND, False, {"can_set_aside": True}, WaitHere()),
        (STREAM, SECOND, True, {"can_set_aside": True}, AskAgain(set_aside=True)),
        (STREAM, BEHIND_ASIDE, False, {"can_set_aside": True}, AskAgain(set_aside=True)),
        (STREAM, SECOND, False, {"can_set_aside": True, "crowded": True}, AskAgain(set_aside=True)),
        (CORE, SECOND, True, {}, WaitHere()),
        (CORE, SECOND, True, {"has_room": False}, PutBack(1)),
        (STREAM, SECOND, True, {"has_room": False, "permitted": False}, PutBack(10)),
        (dispatch(left=5), SECOND, True, {"has_room": False, "permitted": False}, PutBack(4.4)),
        (dispatch(left=0.7), SECOND, True, {"has_room": False}, OutOfTime()),
        (dispatch(left=0.7), RECOVERING, True, {"has_room": False}, Overdue()),
        (TIMER, SECOND, True, {}, WaitHere()),
        (TIMER, SECOND, True, {"permitted": False}, PutBack(1)),
        (TIMER, BEHIND_ASIDE, False, {}, PutBack(1)),
    ],
)
def test_a_dispatch_that_has_to_wait(given, wait, ready, here, expected):
    assert short(admit.when_queued(given, wait, ready, Circumstances(now=NOW, **here))) == expected


@pytest.mark.parametrize(
    ("given", "here", "policy", "expected"),
    [
        (STREAM, {"has_slot": True}, "wait", WaitHere()),
        (STREAM, {"has_slot": True}, "proceed", Unrecorded()),
        (STREAM, {}, "proceed", WaitHere()),
        (STREAM, {"has_room": False}, "wait", PutBack(1)),
        (TIMER, {"has_slot": True}, "proceed", PutBack(1)),
    ],
)
def test_a_dispatch_that_cant_reach_the_ledger(given, here, policy, expected):
    assert admit.when_ledger_is_away(given, Circumstances(**here), waits=policy == "wait") == expected


@pytest.mark.parametrize(
    ("given", "policy", "may_have_begun", "expected"),
    [
        (STREAM, "wait", False, True),
        (STREAM, "proceed", True, False),
        (dispatch(operation="aw.resume"), "proceed", False, False),
        (dispatch(operation="aw.resume"), "proceed", True, True),
        (dispatch("core", operation="aw.resume"), "proceed", True, False),
    ],
)
def test_under_proceed_only_a_resume_that_may_have_begun_waits(given, policy, may_have_begun, expected):
    assert (
        admit.waits_for_ledger(given, policy_waits=policy == "wait", may_have_begun=may_have_begun)
        == expected
    )


@pytest.mark.parametrize(
    ("given", "answer", "expected"),
    [
        (STREAM, "nothing", OutOfTime()),
        (STREAM, STORED, STORED),
        (STREAM, Held(2), PutBack(2)),
        (STREAM, Held(0), Overdue()),
        (CORE, Held(0), OutOfTime(MAYBE)),
    ],
)
def test_a_dispatch_whose_time_is_up(given, answer, expected):
    assert admit.at_cutoff(given, answer, 15) == expected


@pytest.mark.parametrize(
    ("lease", "next_in_line", "unmoved_for", "expected"),
    [(15, False, 0, 1), (1.5, False, 0, 0.5), (15, True, 0, 0.005), (15, True, 60, 0.25)],
)
def test_only_the_next_in_line_polls_quickly(lease, next_in_line, unmoved_for, expected):
    assert admit.poll_seconds(lease, next_in_line=next_in_line, unmoved_for=unmoved_for) == expected


@pytest.mark.parametrize(
    ("given", "waited", "policy", "expected"),
    [
        (STREAM, 0, "wait", PutBack(1)),
        (STREAM, 20, "wait", PutBack(5)),
        (STREAM, 600, "wait", PutBack(10)),
        (dispatch(left=2), 600, "wait", PutBack(1.4)),
        (dispatch(left=0.5), 0, "wait", OutOfTime()),
        (CORE, 0, "wait", "invoke_failed"),
        (STREAM, 0, "proceed", Unrecorded()),
        (dispatch(operation="aw.resume"), 0, "proceed", "invoke_failed"),
        (TIMER, 0, "proceed", PutBack(1)),
    ],
)
def test_a_dispatch_that_needs_a_database_that_is_away(given, waited, policy, expected):
    given = replace(given, stored_at=NOW - waited)
    assert short(admit.when_record_is_away(given, NOW, waits=policy == "wait")) == expected
