"""How a dispatch ends, as tables."""

import pytest

from aw_bridge.protocol import responses
from aw_bridge.protocol.letters import Letter
from aw_ledger.records import Committed, Stored
from aw_runtime.core.events import Admitted, Beside, Requester, Stopped
from aw_runtime.core.history import StaffAct
from aw_runtime.core.stops import timed_out
from aw_serve.dispatch.rules import settle
from aw_serve.dispatch.rules.requesters import Moment
from aw_serve.dispatch.rules.settle import STILL_AT_WORK, FollowUp, TurnFacts
from aw_serve.dispatch.rules.verdicts import NOT_FOUND, OVERLOADED, PassOn, given_up
from aw_serve.dispatch.rules.writes import MAYBE, UNTOUCHED, Writes
from tests.rules.given import INTENDED, NOW, PAID, bare_run, dispatch, position, run, run_that_called, told

STREAM, CORE, TIMER, EXPIRED = dispatch(), dispatch("core"), dispatch("timer"), dispatch(left=-1)
WAITS, LATE = Requester(waits=True), timed_out("")
RUNS = {
    "timed out": run(LATE),
    "paid, and timed out": run(INTENDED, PAID, LATE),
    "denied": run(Stopped(reason="guardrail_denied", message="No.")),
    "parked": run(asks=True, parked=True),
    "parked, with a requester": run(asks=True, parked=True, requester=WAITS),
    "in doubt, with a requester": run(INTENDED, parked=True, requester=WAITS),
    "in doubt, past the deadline": run(
        INTENDED, parked=True, requester=Requester(waits=True, deadline=NOW - 1)
    ),
    "timed out, with a requester": run(LATE, requester=WAITS),
    **{kind: bare_run(act=StaffAct(kind, "Sam")) for kind in ("take_over", "say", "hand_back")},
    "kept for a person": bare_run(Admitted(), with_human=True),
    "looked": run_that_called(),
    "transferred": run_that_called(transfers=True, ends_turn=True),
    "withdrew": run_that_called(Beside(run_id="parked", messages=(), call_ids=()), withdraws=True),
}


def commit_for(name, **facts):
    return settle.commit_for(STREAM, STREAM.ticket("token"), RUNS[name], TurnFacts(**facts), Moment(NOW, NOW))


@pytest.mark.parametrize(
    ("first", "second", "joined"),
    [
        (UNTOUCHED, UNTOUCHED, UNTOUCHED),
        (UNTOUCHED, MAYBE, MAYBE),
        (Writes(2), Writes(1), Writes(2)),
        (Writes(1), MAYBE, Writes(1, unknown=True)),
    ],
)
def test_what_is_known_of_writes_only_grows(first, second, joined):
    assert first | second == second | first == joined
    assert bool(joined) == (joined != UNTOUCHED)


@pytest.mark.parametrize(
    ("settled", "expected"),
    [
        (settle.refusal(OVERLOADED), "overloaded retryable"),
        (settle.refusal(OVERLOADED, MAYBE), "overloaded"),
        (settle.refusal(OVERLOADED, Writes(1)), "overloaded"),
        (settle.refusal(NOT_FOUND), "not_found"),
        (settle.refusal(given_up()), "invoke_failed, crashed letter"),
        (settle.refusal(given_up(writes=Writes(1))), "invoke_failed, crashed letter that needs force"),
        (settle.put_back(STREAM, 2), "back in 2"),
        (settle.put_back(CORE, 2), "overloaded retryable"),
        (settle.put_back(CORE, 2, writes=MAYBE), "overloaded"),
        (settle.without_ledger(STREAM, MAYBE, waits=True), "back in 0"),
        (settle.without_ledger(CORE, UNTOUCHED, waits=True), "invoke_failed retryable"),
        (settle.without_ledger(STREAM, MAYBE, waits=False), "invoke_failed"),
        (settle.without_ledger(TIMER, MAYBE, waits=False), "back in 0"),
        (settle.out_of_time(STREAM, UNTOUCHED), "timeout retryable"),
        (settle.out_of_time(EXPIRED, UNTOUCHED), "timeout retryable, expired letter"),
        (settle.out_of_time(EXPIRED, MAYBE), "timeout, expired letter that needs force"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_dispatch_that_runs_no_turn(settled, expected):
    assert told(settled) == expected


@pytest.mark.parametrize(
    ("given", "stored_for", "hold", "state", "expected", "to_results"),
    [
        (STREAM, 0, "", None, "ok", True),
        (STREAM, -5, "", None, "ok", False),
        (STREAM, 0, "told", None, "ok", False),
        (TIMER, -5, "", None, "ok", True),
        (EXPIRED, 0, "", RUNS["timed out"], "ok, expired letter", True),
        (EXPIRED, 0, "", RUNS["paid, and timed out"], "ok, expired letter that needs force", True),
        (EXPIRED, 0, "", None, "ok, expired letter that needs force", True),
    ],
)
def test_a_stored_result_is_replayed(given, stored_for, hold, state, expected, to_results):
    stored = Stored(responses.success({"run_id": "r"}), position(stored_for), hold)
    reply = (settled := settle.replayed(given, stored, state)).reply
    assert (told(settled), reply.to_results) == (expected, to_results)
    assert (reply.body, reply.replayed) == (stored.body, True)


@pytest.mark.parametrize(("stored_for", "expected"), [(0, FollowUp(STREAM.session, True, True)), (-1, None)])
def test_a_message_that_finds_its_own_result_repeats_the_follow_up(stored_for, expected):
    stored = Stored(responses.success({}), position(stored_for), "")
    assert (STREAM.fence, settle.replayed(STREAM, stored, None).follow_up) == (1, expected)


@pytest.mark.parametrize(
    ("given", "writes", "passed_for", "expected", "keeps_place", "answers_early"),
    [
        (STREAM, UNTOUCHED, 0, "back in 1", True, False),
        (dispatch(left=2.1), UNTOUCHED, 0, "back in 0.5", True, False),
        (dispatch(left=0.3), UNTOUCHED, 0, "back in 0.5", True, True),
        (STREAM, UNTOUCHED, 600, "invoke_failed retryable, agent_missing letter", False, False),
        (STREAM, MAYBE, 600, "invoke_failed, agent_missing letter that needs force", False, False),
        (CORE, UNTOUCHED, 0, "invoke_failed retryable", False, False),
        (TIMER, UNTOUCHED, 599, "back in 0", False, False),
        (TIMER, UNTOUCHED, 600, "back in 0, agent_missing letter", False, False),
        (TIMER, UNTOUCHED, 6000, "back in 0", False, False),
    ],
)
def test_a_request_is_left_to_another_replica(
    given, writes, passed_for, expected, keeps_place, answers_early
):
    passed = settle.pass_on(given, PassOn(Letter("agent_missing", ""), writes), passed_for, NOW)
    assert (told(passed.settled), passed.keep_place) == (expected, keeps_place)
    assert bool(passed.early_answer) == answers_early


@pytest.mark.parametrize(
    ("name", "facts", "expected", "stored_as"),
    [
        ("timed out", {}, "timeout retryable", "plain"),
        ("timed out", {"writes": MAYBE}, "timeout", "plain"),
        ("timed out", {"may_be_elsewhere": True}, "timeout retryable", ""),
        ("timed out", {"letter": Letter("expired", "")}, "timeout retryable, expired letter", "plain"),
        ("paid, and timed out", {"writes": Writes(1)}, "timeout", "final effects"),
        ("denied", {}, "guardrail_denied", "plain"),
        ("parked", {}, "approval_required", "final effects"),
        ("parked, with a requester", {}, "approval_required", "final effects held"),
        ("parked, with a requester", {"answered_early": True}, "approval_required", "final effects once"),
        ("parked, with a requester", {"resumed": True}, "approval_required", "final effects"),
        ("in doubt, with a requester", {}, "needs_reconciliation", "final effects held"),
        ("in doubt, past the deadline", {}, "needs_reconciliation", "final effects once"),
        ("timed out, with a requester", {}, "timeout retryable", "plain once"),
        *((name, {}, "ok", "final") for name in ("take_over", "say", "hand_back", "kept for a person")),
        ("looked", {}, "ok", "final plain"),
        ("transferred", {}, "ok", "final"),
        ("withdrew", {}, "ok", "final"),
    ],
    ids=str,
)
def test_what_a_turn_commits(name, facts, expected, stored_as):
    result, options, settled, _ = commit_for(name, **facts)
    flags = [flag for flag in ("final", "effects", "plain") if getattr(result, flag)]
    assert (told(settled), " ".join([*flags, options.hold]).strip()) == (expected, stored_as)
    assert (result.body, settled.reply.silent) == (settled.reply.body, options.hold == "held")


@pytest.mark.parametrize(
    ("name", "replicates", "at_deadline", "expected"),
    [
        ("paid, and timed out", False, False, "the outcome"),
        ("paid, and timed out", True, True, STILL_AT_WORK),
        ("timed out", True, True, "the outcome"),
        ("parked", False, True, STILL_AT_WORK),
        ("parked, with a requester", False, False, None),
        ("parked, with a requester", False, True, STILL_AT_WORK),
    ],
)
def test_before_its_commit_a_caller_hears_only_what_cant_be_undone(name, replicates, at_deadline, expected):
    said = settle.answer_before_commit(
        commit := commit_for(name), replicates=replicates, at_deadline=at_deadline
    )
    assert said == (commit.result.body if expected == "the outcome" else expected)


@pytest.mark.parametrize(
    ("found", "expected", "silent", "follow_up"),
    [
        ("", "approval_required", False, (False, False)),
        ("erased", "cancelled", False, (False, False)),
        ("taken_over", "approval_required", True, (False, False)),
        ("has_set_aside", "approval_required", False, (True, False)),
        ("has_notices", "approval_required", False, (False, True)),
    ],
)
def test_what_a_commit_finds_changes_the_answer(found, expected, silent, follow_up):
    committed = Committed(**{name: name == found for name in Committed.__slots__})
    settled = settle.after_commit(commit_for("parked").settled, committed, "s", "r")
    assert (told(settled), settled.reply.silent, settled.follow_up) == (
        expected,
        silent,
        FollowUp("s", *follow_up),
    )


@pytest.mark.parametrize(
    ("name", "lease_lost", "to_results"),
    [("parked", False, True), ("parked", True, False), ("denied", True, True)],
)
def test_an_outcome_that_cant_be_committed_leaves_a_letter(name, lease_lost, to_results):
    settled = settle.uncommitted(commit_for(name), "r", "Redis failed", lease_lost=lease_lost)
    assert told(settled).endswith(", uncommitted letter that needs force")
    assert settled.reply.to_results == to_results
