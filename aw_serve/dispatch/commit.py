"""Commits a run that is at rest, with the timers that it needs and the notices that it leaves."""

import time
from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from aw_bridge.protocol import responses
from aw_bridge.protocol.letters import Letter
from aw_digits import dumps
from aw_ledger.errors import LedgerDamaged
from aw_ledger.records import Notice, Result, Sequel, Ticket
from aw_runtime.core.codec import Unreadable, decode_run
from aw_runtime.core.events import Event, Stopped
from aw_runtime.core.fold import fold
from aw_runtime.core.parks import expiry_of
from aw_runtime.core.state import State
from aw_runtime.core.stops import cancelled
from aw_runtime.engine.recorder import Watcher
from aw_runtime.engine.turn import Turn
from aw_serve.dispatch.notices import (
    for_audit,
    for_dead_letters,
    for_parked_list,
    for_results,
    letter_of_doubt,
)
from aw_serve.dispatch.requesters import waits
from aw_serve.dispatch.responses import response_of
from aw_serve.dispatch.verdicts import NEVER_CAME_BACK, UNREADABLE
from aw_serve.sessions.journal import RunJournal, UnstoredJournal
from aw_serve.sessions.store import SessionStore
from aw_serve.sessions.timers import RunTimer, timers_of
from aw_serve.tenants.tenants import Tenants

_NO_TIMERS = frozenset[RunTimer]()


@dataclass(frozen=True, slots=True)
class Telling:
    """Which streams there are. A command doesn't know, and can't send anything, so it leaves all to a replica."""

    results: bool = True
    audit: bool = True
    sends: bool = False


def result_for(ticket: Ticket, body: bytes, *, final: bool = False, effects: bool = False) -> Result:
    return Result(ticket.dispatch, ticket.position, ticket.delivery, body, final, effects, plain=not effects)


def outcome_for(ticket: Ticket, body: bytes, state: State) -> Result:
    """A run that has parked may yet have effects, by its resume. One that was interrupted must stay stopped."""
    effects = bool(state.effects or state.parks)
    plain = not (effects or state.withdrawn or (state.ending and state.ending.interrupted))
    return Result(ticket.dispatch, ticket.position, ticket.delivery, body, state.final, effects, plain=plain)


class Committer:
    """`watchers` see the events that close other dispatches' runs."""

    def __init__(
        self, store: SessionStore, telling: Telling, tenants: Tenants, watchers: Sequence[Watcher] = ()
    ) -> None:
        self._watchers = watchers
        self._store, self._telling, self._tenants = store, telling, tenants

    async def commit(
        self,
        journal: RunJournal,
        state: State | None,
        result: Result | None,
        sequel: Sequel | None = None,
        told: dict[str, Any] | None = None,
    ) -> bool:
        """One attempt, safe to repeat. `told` is for the notice, whose outcome is the one in the sequel."""
        store = self._store
        if state is None:
            return await journal.commit(None, result, sequel)
        if self._telling.audit:
            told = (told or {}) | for_audit(journal.events(), journal.parked_before)
        if state.park and (unlisted := await store.index.park(state)):
            told = (told or {}) | for_parked_list(unlisted)
        if told:
            sequel, journal.left_notice = sequel or Sequel(), True
            outcome = sequel.notice.outcome if sequel.notice else b""
            id_ = f"{journal.run.id} {state.progress} {state.phase}"
            sequel = replace(sequel, notice=Notice(id_, dumps(told), outcome))
        timers = timers_of(state) if state.parks else _NO_TIMERS
        if state.park:
            sequel = replace(sequel or Sequel(), park_seconds=max(0, expiry_of(state) - time.time()))
            asked_for = state.start.needs_timers or state.waiting
            await (store.timers.arm if asked_for else store.timers.try_to_arm)(timers)
        if (journal.parked_before and waits(state.start) and not state.park) or not self._telling.sends:
            await self._arm_to_tell(state)
        if self._is_capped(state):
            await store.usage.write()  # So that the next turn sees it, on any replica.
        kept = await journal.commit(state, result, sequel)
        store.index.rest(state.start)
        if not journal.parked_before:
            store.usage.add_turn(state)
        if state.parks:
            self._tidy(journal, state, timers, kept)
        return kept

    async def close_run(
        self, journal: RunJournal, state: State | None, event: Stopped, letter: Letter | None = None
    ) -> None:
        """End a run that nobody is running, or park it if a write is in doubt."""
        run, told = journal.run, {}
        was_parked = bool(run.park)
        owner = Ticket(journal.lease.ticket.session, run.dispatch, run.position, 0, "")
        if state:
            if event.reason == "park_expired" and state.in_doubt:
                letter = letter_of_doubt(state)
            told = for_dead_letters(state.start, letter) if letter else {}
            why = run.why_cancelled if event.reason == "cancelled" else ""
            stopped = replace(event, detail=why or event.detail)
            Turn(state, journal, self._watchers, self._store.session_seconds).stop(stopped)
            result = outcome_for(owner, response_of(state)[1], state)
            # A message that may yet come back stores its own outcome.
            if self._telling.results and (was_parked or event.detail == NEVER_CAME_BACK):
                id_ = f"{run.id} ended" if was_parked else run.position
                told |= for_results(state.start, id_, parked=journal.parked_before > 0)
        else:
            result = result_for(
                owner, responses.failure("invoke_failed", UNREADABLE), final=True, effects=True
            )
        sequel = Sequel(notice=Notice("", b"", result.body))
        if state and state.park and waits(state.start) and not journal.parked_before:
            sequel = replace(sequel, hold="held")  # Its request gives the route when it comes back.
        # A parked run's dispatch has had its answer.
        await self._store.retry.call(
            partial(self.commit, journal, state, None if was_parked else result, sequel, told)
        )

    async def notice_of_forget(self, ticket: Ticket, ended: list[list[Event]]) -> Notice:
        """For the session's run as it stands, which a forget ends with no commit. Its journal is added to `ended`."""
        session = ticket.session
        try:
            run = (status := await self._store.ledger.status(session)).run
        except LedgerDamaged:
            return Notice("", b"")
        if not (run and run.progress and run.position < max(ticket.position, status.forgotten)):
            return Notice("none", b"")
        try:
            events, state = decode_run(await self._store.ledger.journal(session, run.id))
        except (Unreadable, LedgerDamaged):
            return Notice(f"{run.id} {run.progress}", b"")
        ended.append(events)
        if state.parks and waits(state.start):
            await self._arm_to_tell(state)
        told = (
            for_results(state.start, f"{run.id} ended", parked=True)
            if run.park and self._telling.results
            else {}
        )
        if self._telling.audit:
            parks, journal = state.parks, UnstoredJournal(events)
            while state.phase != "ended":  # A write in doubt parks it first.
                Turn(state, journal).stop(cancelled())
            told |= for_audit(journal, parks)
        return Notice(f"{run.id} {run.progress}", dumps(told) if told else b"")

    def tidy_after_forget(self, ended: list[list[Event]]) -> None:
        for events in ended:
            self._store.timers.disarm(timers_of(state := fold(events)))
            self._store.index.rest(state.start)
            self._store.index.unpark(state.start, events)

    async def _arm_to_tell(self, state: State) -> None:
        """A replica sends its notices at once, so its timer only covers its death."""
        delay = self._store.lease_seconds if self._telling.sends else 0
        await self._store.timers.arm([RunTimer.of("tell", state.start, time.time() + delay)])

    def _is_capped(self, state: State) -> bool:
        for holder in state.everyone:
            if holder.spec.limits.daily_token_cap_per_tenant is not None:
                return True
        return self._tenants.daily_cost(state.start.tenant) is not None

    def _tidy(self, journal: RunJournal, state: State, timers: Set[RunTimer], kept: bool) -> None:
        store = self._store
        store.timers.disarm(journal.timers - timers if kept else journal.timers | timers)
        store.index.add(state.start)  # Its entry may have lapsed while it was parked.
        store.index.unpark(state.start, journal.events(), but=state.park if kept else None)
        if state.park and kept and journal.lease.ticket.cancelled and not state.in_doubt:
            closing = [RunTimer.of("cancelled", state.start, time.time())]
            store.retry.in_background(lambda: store.timers.arm(closing))
