"""How a dispatch ends: what its caller is told, what the ledger stores, and what is left to do before the ack."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from aw_bridge.protocol import responses
from aw_bridge.protocol.letters import Letter
from aw_bridge.protocol.outcomes import Outcome, Redeliver, Reply
from aw_ledger.limits import MAX_PASSED_SECONDS
from aw_ledger.records import CommitOptions, Committed, Result, Stored, Ticket
from aw_runtime.core.keys import user_in
from aw_runtime.core.state import State
from aw_serve.dispatch.rules.identity import Dispatch
from aw_serve.dispatch.rules.requesters import Moment, first_commit_options, headers_after_park, waits
from aw_serve.dispatch.rules.responses import response_of, run_id_in
from aw_serve.dispatch.rules.verdicts import (
    EXPIRED,
    FORGOTTEN,
    LEDGER_AWAY,
    NOT_IN_TIME,
    OVERLOADED,
    UNAVAILABLE,
    UNFINISHED,
    NothingDue,
    PassOn,
    Refuse,
    RepeatPark,
)
from aw_serve.dispatch.rules.writes import MAYBE, UNTOUCHED, Writes, is_retryable, marked, writes_of
from aw_serve.sessions.timers import MAX_RETRY_SECONDS
from aw_serve.telemetry.report import Report

TOMBSTONE = responses.failure("cancelled", FORGOTTEN)
NO_LONGER_KEPT = responses.failure(
    "cancelled", "This request has run before, and its outcome is no longer kept."
)
STILL_AT_WORK = responses.failure("timeout", UNFINISHED)
PASS_ON_SECONDS = 1


@dataclass(frozen=True, slots=True)
class FollowUp:
    """What is done for a session between a response and its ack. Should the replica die first, a redelivery does it."""

    session: str
    list_next: bool
    """The session's next request that is set aside may now be recalled."""
    send_notices: bool


@dataclass(frozen=True, slots=True)
class Settled:
    outcome: Outcome
    report: Report
    follow_up: FollowUp | None = None
    origin: str = ""
    """If the response tells of a run that an earlier message requested, that message's position."""

    @property
    def reply(self) -> Reply:
        assert isinstance(self.outcome, Reply)
        return self.outcome

    def with_reply(self, **changes: Any) -> "Settled":
        return replace(self, outcome=replace(self.reply, **changes))


# With no turn


def success(output: dict[str, Any]) -> Settled:
    return Settled(Reply(responses.success(output)), Report("ok"))


def refusal(refuse: Refuse, writes: Writes = UNTOUCHED) -> Settled:
    writes |= refuse.writes
    body = responses.failure(refuse.code, refuse.message, retryable=is_retryable(refuse.transient, writes))
    report = Report(refuse.code, run_id=refuse.letter.run_id if refuse.letter else "", detail=refuse.detail)
    return Settled(Reply(body, letter=marked(refuse.letter, writes)), report)


def put_back(
    dispatch: Dispatch, delay: float, otherwise: Refuse = OVERLOADED, writes: Writes = UNTOUCHED
) -> Settled:
    """In core mode the request wouldn't come again, so it is refused."""
    return (
        Settled(Redeliver(delay), Report("put_back"))
        if dispatch.source.redelivers
        else refusal(otherwise, writes)
    )


def without_ledger(dispatch: Dispatch, writes: Writes, *, waits: bool) -> Settled:
    if waits or not dispatch.source.has_sender:
        return put_back(dispatch, 0, LEDGER_AWAY, writes)
    return refusal(LEDGER_AWAY, writes)


def out_of_time(dispatch: Dispatch, writes: Writes) -> Settled:
    letter = Letter("expired", EXPIRED) if dispatch.expired else None
    return refusal(Refuse("timeout", NOT_IN_TIME, transient=True, letter=letter), writes)


def repeated_park(parked: State, origin: str) -> Settled:
    code, body = response_of(parked)
    return Settled(Reply(body), Report(code, run_id=parked.start.run_id), origin=origin)


def replayed(dispatch: Dispatch, stored: Stored, state: State | None) -> Settled:
    """The answer from a stored result. `state` is the result's run, if it was read."""
    run_id = run_id_in(stored.body)
    own = stored.position == dispatch.position or not dispatch.source.has_sender
    writes = writes_of(state) if state else MAYBE if run_id else UNTOUCHED
    reply = Reply(
        stored.body,
        replayed=True,
        to_results=own and stored.hold != "told",
        headers=headers_after_park(dispatch, state.start) if state and dispatch.resumes else (),
        letter=marked(Letter("expired", EXPIRED, run_id), writes) if dispatch.expired else None,
        user=(state and user_in(state.start)) or "",
    )
    # The replica that stored it may have died before its follow-up, even if NATS calls this the first delivery.
    follow_up = FollowUp(dispatch.session, list_next=True, send_notices=True) if own else None
    return Settled(reply, Report("replayed", run_id=run_id), follow_up, stored.origin)


class Release(NamedTuple):
    keep_place: bool
    """The dispatch stays in the queue, and leaves it afterwards with a stored result."""
    sure: bool
    """The verdict says that there is a park, or none. A master that has been replaced may be wrong about that."""


def release_for(verdict: Refuse | RepeatPark | NothingDue) -> Release:
    """How a dispatch that has the lease gives it up."""
    if isinstance(verdict, Refuse) and verdict.remembered:
        return Release(keep_place=True, sure=False)
    return Release(keep_place=isinstance(verdict, RepeatPark), sure=True)


class PassedOn(NamedTuple):
    settled: Settled
    keep_place: bool = False
    early_answer: bytes | None = None


def pass_on(dispatch: Dispatch, verdict: PassOn, passed_for: float, now: float) -> PassedOn:
    """For a request that replicas have been leaving to each other for `passed_for` seconds."""
    letter, writes = verdict.letter, verdict.writes
    report = Report("put_back", run_id=letter.run_id, detail=letter.detail)
    if not dispatch.source.has_sender:  # It goes on trying, ever more seldom, and says so once.
        just_overdue = 0 <= passed_for - MAX_PASSED_SECONDS < MAX_RETRY_SECONDS
        return PassedOn(Settled(Redeliver(letter=marked(letter, writes) if just_overdue else None), report))
    if not dispatch.source.redelivers or passed_for >= MAX_PASSED_SECONDS:
        kept = letter if dispatch.source.redelivers else None
        return PassedOn(
            refusal(
                Refuse("invoke_failed", UNAVAILABLE, transient=True, letter=kept, detail=letter.detail),
                writes,
            )
        )
    left = math.inf if dispatch.expired else dispatch.cutoff - now
    if left < 0.3:
        return PassedOn(Settled(Redeliver(0.5), report), True, out_of_time(dispatch, writes).reply.body)
    return PassedOn(Settled(Redeliver(min(PASS_ON_SECONDS, left / 4)), report), True)


def result_for(ticket: Ticket, body: bytes, *, final: bool = False) -> Result:
    """For a response that no run gave. If `final`, to run the dispatch again would repeat something."""
    return Result(
        ticket.dispatch, ticket.position, ticket.delivery, body, final, effects=final, plain=not final
    )


# After a turn


def result_of_run(ticket: Ticket, body: bytes, state: State) -> Result:
    """A run that has parked may yet have effects, by its resume. What was stopped must stay stopped.

    Only the history says who has a conversation, and what its customer has written to that person.
    """
    effects = bool(state.effects or state.parks)
    stopped = state.withdrawn or state.withdrew or (state.ending and state.ending.interrupted)
    plain = not (effects or stopped or state.start.act or state.is_with_human)
    return Result(ticket.dispatch, ticket.position, ticket.delivery, body, state.final, effects, plain)


@dataclass(frozen=True, slots=True, kw_only=True)
class TurnFacts:
    """What is known of a turn that has ended or parked, beyond its state."""

    writes: Writes = UNTOUCHED
    letter: Letter | None = None
    resumed: bool = False
    """The run had parked before this turn."""
    answered_early: bool = False
    may_be_elsewhere: bool = False


class Commit(NamedTuple):
    """What to store, and how the dispatch ends if that goes well."""

    result: Result
    options: CommitOptions
    settled: Settled
    parks: bool = False

    def must_precede_answer(self, *, replicates: bool) -> bool:
        """Nobody can resume a park that wasn't stored, and a failover can undo a result that only the master has."""
        return self.parks or (replicates and not self.result.plain)


def commit_for(dispatch: Dispatch, ticket: Ticket, state: State, facts: TurnFacts, moment: Moment) -> Commit:
    code, body = response_of(state, facts.writes if facts.writes.beyond(state) else UNTOUCHED)
    options = CommitOptions()
    if waits(state.start) and not facts.resumed:
        options = first_commit_options(dispatch, state, moment, answered_early=facts.answered_early)
    result = result_of_run(ticket, body, state)
    if facts.may_be_elsewhere and not state.completed:
        # A master that has been replaced doesn't know what the other delivery has done since.
        result = replace(result, plain=False)
    reply = Reply(
        body,
        silent=options.hold == "held",
        headers=headers_after_park(dispatch, state.start) if facts.resumed else (),
        letter=marked(facts.letter, facts.writes),
        user=user_in(state.start) or "",
    )
    return Commit(result, options, Settled(reply, Report.of(code, state)), bool(state.park))


def answer_before_commit(commit: Commit, *, replicates: bool, at_deadline: bool) -> bytes | None:
    """What the caller is told while the commit can't be made. It hears the outcome only if that can't be undone."""
    silent = commit.settled.reply.silent
    if silent and not at_deadline:
        return None
    return (
        STILL_AT_WORK if silent or commit.must_precede_answer(replicates=replicates) else commit.result.body
    )


def after_commit(settled: Settled, committed: Committed, session: str, run_id: str) -> Settled:
    if committed.erased:
        settled = Settled(Reply(TOMBSTONE, headers=settled.reply.headers), Report("cancelled", run_id=run_id))
    settled = settled.with_reply(silent=settled.reply.silent or committed.taken_over)
    return replace(settled, follow_up=FollowUp(session, committed.has_set_aside, committed.has_notices))


def uncommitted(commit: Commit, run_id: str, why: str, *, lease_lost: bool) -> Settled:
    """For a turn whose caller has been answered, and whose commit can never be made."""
    letter = Letter("uncommitted", f"it was answered, but its outcome was not stored, since {why}", run_id)
    # A new holder may find a write in doubt, and the results stream keeps only the first outcome that it is given.
    to_results = commit.result.plain or not lease_lost
    return commit.settled.with_reply(letter=marked(letter, MAYBE), silent=False, to_results=to_results)


def follow_up_for(dispatch: Dispatch, *, queued: bool, leased: bool, may_be_elsewhere: bool) -> FollowUp:
    """For a dispatch that has made no commit of its own, which would have said what is left to do."""
    repeated = dispatch.fence > 1 or not dispatch.source.has_sender
    return FollowUp(dispatch.session, queued or may_be_elsewhere, leased or repeated)
