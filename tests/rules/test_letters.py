"""Which requests become dead letters, and whether a letter's retry may run, as tables."""

import pytest

from aw_bridge.protocol.letters import Letter
from aw_bridge.protocol.outcomes import Reply
from aw_bridge.protocol.responses import failure, success
from aw_bridge.protocol.retries import Retry
from aw_ledger.limits import DAY
from aw_ledger.records import Stored
from aw_runtime.core.side_turn import beside
from aw_runtime.core.stops import cancelled, superseded, timed_out
from aw_serve.dispatch.rules import letters
from aw_serve.dispatch.rules.decide import CloseOther, Start
from aw_serve.dispatch.rules.letters import RetryFacts
from aw_serve.dispatch.rules.verdicts import NEVER_CAME_BACK, Refuse, RepeatPark
from tests.rules.given import INTENDED, NOW, PAID, dispatch, position, run

RETRY, FORCED = Retry(position(-60), position(-60)), Retry(position(-60), position(-60), force=True)
PASSING, LASTING = failure("invoke_failed", "", retryable=True), failure("invoke_failed", "")
UNAWAITED, EXPIRED = {"awaited": False}, Letter("expired", "")
PARKED = run(asks=True, parked=True)


@pytest.mark.parametrize(
    ("asked", "reply", "reason"),
    [
        ({}, Reply(PASSING), None),
        (UNAWAITED, Reply(PASSING), "failed"),
        (UNAWAITED, Reply(failure("invoke_failed", "", cause="credentials")), "failed"),
        (UNAWAITED, Reply(LASTING), None),
        (UNAWAITED, Reply(success({})), None),
        (UNAWAITED, Reply(PASSING, to_results=False), None),
        (UNAWAITED | {"operation": "aw.status"}, Reply(PASSING), None),
        (UNAWAITED | {"source": "timer"}, Reply(PASSING), None),
        (UNAWAITED | {"retry": RETRY}, Reply(PASSING), None),
        ({}, Reply(PASSING, letter=EXPIRED), "expired"),
        ({"retry": RETRY}, Reply(PASSING, letter=EXPIRED), None),
        ({"retry": RETRY}, Reply(LASTING, letter=EXPIRED), "expired"),
    ],
)
def test_which_answers_leave_a_letter(asked, reply, reason):
    letter = letters.letter_for(dispatch(**asked), reply, "r")
    assert (letter and letter.reason) == reason


@pytest.mark.parametrize(
    ("asked", "recent", "may_be_elsewhere", "expected"),
    [
        ({}, True, True, True),
        ({}, False, False, True),
        ({}, False, True, False),
        ({"retry": RETRY}, False, False, False),
        ({"operation": "aw.cancel"}, True, False, False),
        ({"fault": "The body isn't JSON."}, True, False, False),
    ],
)
def test_the_ledger_watches_a_dispatch_only_if_it_knows_of_every_copy(
    asked, recent, may_be_elsewhere, expected
):
    assert letters.can_watch(dispatch(**asked), recent=recent, may_be_elsewhere=may_be_elsewhere) == expected


@pytest.mark.parametrize(
    ("retry", "body", "state", "expected"),
    [
        (RETRY, LASTING, run(timed_out("")), True),
        (RETRY, LASTING, run(INTENDED, PAID, timed_out("")), False),
        (FORCED, LASTING, run(INTENDED, PAID, timed_out("")), True),
        (RETRY, LASTING, None, False),
        (FORCED, success({}), None, False),
        (RETRY, failure("cancelled", ""), run(cancelled()), False),
        (RETRY, failure("cancelled", ""), run(cancelled(NEVER_CAME_BACK)), True),
    ],
)
def test_a_retry_reopens_only_a_failure_that_wrote_nothing_unless_it_is_forced(retry, body, state, expected):
    assert letters.reopens(retry, Stored(body, retry.position), state) == expected


@pytest.mark.parametrize(
    ("retry", "facts", "refusal"),
    [
        (RETRY, {"ended_at": ""}, None),
        (RETRY, {"ended_at": RETRY.position}, None),
        (RETRY, {"ended_at": position(-30)}, "needs_force"),
        (RETRY, {"knows_all": True}, None),
        (RETRY, {}, "needs_force"),
        (FORCED, {"ended_at": position(-30)}, None),
        (FORCED, {"forgotten": position(-30)}, "cancelled"),
        (FORCED, {"forgotten": position(-90)}, None),
        (FORCED, {"wall_now": NOW + 30 * DAY}, "cancelled"),
    ],
)
def test_whether_a_retry_with_no_result_may_run(retry, facts, refusal):
    refused = letters.refusal_of_retry(dispatch(retry=retry), retry, RetryFacts(**{"wall_now": NOW} | facts))
    assert (refused and refused.code) == refusal


@pytest.mark.parametrize(
    ("decision", "retryable_as"),
    [
        (Start(), None),
        (CloseOther(cancelled(NEVER_CAME_BACK)), None),
        (Refuse("invalid_resume", ""), None),
        (Start(beside=beside(PARKED)), "session_busy"),
        (RepeatPark(PARKED, ""), "session_busy"),
        (CloseOther(superseded("d")), "session_busy"),
        (Refuse("agent_not_found", ""), "agent_not_found"),
    ],
)
def test_a_retry_that_is_turned_away_for_now_keeps_its_letter(decision, retryable_as):
    changed = letters.for_a_retry(decision)
    assert (changed.code, changed.transient) == (retryable_as, True) if retryable_as else changed == decision
