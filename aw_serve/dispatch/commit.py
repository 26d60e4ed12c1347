"""Commits a run that has ended or parked, with the timers that it needs and the notices that it leaves."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

from aw_bridge.protocol import responses
from aw_bridge.protocol.letters import Letter
from aw_digits import dumps
from aw_ledger.errors import LedgerDamaged
from aw_ledger.records import CommitOptions, Committed, Notice, Result, Ticket
from aw_runtime.core.codec import Unreadable, decode_run
from aw_runtime.core.events import Event, Stopped
from aw_runtime.core.fold import fold
from aw_runtime.core.parks import expiry_of
from aw_runtime.core.state import State
from aw_runtime.core.stops import cancelled
from aw_runtime.engine.recorder import Watcher
from aw_runtime.engine.turn import Turn
from aw_serve.dispatch.rules.notices import (
    Parts,
    for_audit,
    for_dead_letters,
    for_receivers,
    for_results,
    letter_of_doubt,
)
from aw_serve.dispatch.rules.requesters import waits
from aw_serve.dispatch.rules.responses import response_of
from aw_serve.dispatch.rules.settle import result_for, result_of_run
from aw_serve.dispatch.rules.verdicts import NEVER_CAME_BACK, UNREADABLE
from aw_serve.notifications.receivers import KINDS
from aw_serve.sessions.journal import RunJournal, UnstoredJournal
from aw_serve.sessions.store import SessionStore
from aw_serve.sessions.timers import RunTimer, timers_of
from aw_serve.sessions.users import list_for_park
from aw_serve.tenants.tenants import Tenants


@dataclass(frozen=True, slots=True)
class Streams:
    """Which streams there are for notices. A command can't send notices, so it leaves every kind for a replica."""

    results: bool = True
    audit: bool = True
    notified: Collection[str] = KINDS
    """The kinds of notification that some receiver wants."""
    can_send: bool = False


class Committer:
    """`watchers` see the events that close other dispatches' runs."""

    def __init__(
        self, store: SessionStore, streams: Streams, tenants: Tenants, watchers: Sequence[Watcher] = ()
    ) -> None:
        self._store, self.streams, self._tenants, self._watchers = store, streams, tenants, watchers

    async def commit(
        self,
        journal: RunJournal,
        state: State | None,
        result: Result | None,
        options: CommitOptions,
        to_tell: Parts | None = None,
    ) -> Committed:
        """Make one attempt, which is safe to repeat. With no state, the run is closed as it stands."""
        if state is None:
            return await journal.commit(None, result, options)
        if parts := (to_tell or {}) | await self._parts_to_tell(journal, state):
            options = replace(
                options, notice=Notice(f"{journal.run.id} {state.progress} {state.phase}", dumps(parts))
            )
        if state.park:
            options = replace(options, park_seconds=max(0, expiry_of(state) - time.time()))
            await list_for_park(self._store.ledger, journal.lease.ticket.session, options.park_seconds)
        await self._arm_timers(journal, state)
        if self._is_capped(state):
            await self._store.usage.write()  # So that the next turn sees it, on any replica
        committed = await journal.commit(state, result, options)
        self._tidy(journal, state, committed)
        return committed

    async def _parts_to_tell(self, journal: RunJournal, state: State) -> Parts:
        streams = self.streams
        audit = (
            for_audit(journal.events(), journal.parks_at_load) if streams.audit or streams.notified else {}
        )
        parts = (audit if streams.audit else {}) | (audit and for_receivers(audit, streams.notified))
        await self._store.index.note_who_has(state)
        unlisted = state.park and await self._store.index.park(state)
        return parts | {"park": unlisted} if unlisted else parts

    async def _arm_timers(self, journal: RunJournal, state: State) -> None:
        timers = self._store.timers
        if state.park:
            await (timers.arm if state.start.needs_timers or state.waiting else timers.try_to_arm)(
                timers_of(state)
            )
        owes_response = journal.parks_at_load and waits(state.start) and not state.park
        if owes_response or not self.streams.can_send:
            await self._arm_to_tell(state)

    async def _arm_to_tell(self, state: State) -> None:
        """A replica sends its notices at once, so its timer only covers its death."""
        delay = self._store.lease_seconds if self.streams.can_send else 0
        await self._store.timers.arm([RunTimer.of("tell", state.start, time.time() + delay)])

    def _is_capped(self, state: State) -> bool:
        has_token_cap = any(
            holder.spec.limits.daily_token_cap_per_tenant is not None for holder in state.everyone
        )
        return has_token_cap or self._tenants.daily_cost(state.start.tenant) is not None

    def _tidy(self, journal: RunJournal, state: State, committed: Committed) -> None:
        store, park, armed = self._store, None if committed.erased else state.park, timers_of(state)
        store.index.stop_running(state.start)
        if not journal.parks_at_load:
            store.usage.add_turn(state)
        if state.parks:
            store.timers.disarm(journal.timers_at_load - armed if park else journal.timers_at_load | armed)
            store.index.add(state.start)  # Its entry may have lapsed while it was parked.
            store.index.unpark(state.start, journal.events(), but=park)
        if park and committed.cancel_requested and not state.in_doubt:
            store.retry.in_background(
                partial(store.timers.arm, [RunTimer.of("cancelled", state.start, time.time())])
            )

    async def close_run(
        self, journal: RunJournal, state: State | None, event: Stopped, letter: Letter | None = None
    ) -> None:
        """End a run that nobody is running, or park it if a write is in doubt."""
        if state is None:
            await self.close_unreadable_run(journal)
            return
        run, start = journal.run, state.start
        if event.reason == "park_expired" and state.in_doubt:
            letter = letter_of_doubt(state)
        why = journal.lease.signals.cancel if event.reason == "cancelled" else None
        Turn(state, journal, self._watchers, self._store.session_seconds).stop(
            replace(event, detail=why or event.detail)
        )

        to_tell = for_dead_letters(start, letter) if letter else {}
        if self.streams.results and (run.park or event.detail == NEVER_CAME_BACK):
            # Any other run's message may yet come back, and stores its own outcome.
            to_tell |= for_results(
                start, f"{run.id} ended" if run.park else run.position, parked=journal.parks_at_load > 0
            )
        # Its request brings the route, if it returns.
        holds = state.park and waits(start) and not journal.parks_at_load
        body = response_of(state)[1]
        # A park has had its answer.
        result = None if run.park else result_of_run(_owner(journal), body, state)
        options = CommitOptions(hold="held" if holds else "", outcome=body)
        await self._store.retry.call(partial(self.commit, journal, state, result, options, to_tell))

    async def close_unreadable_run(self, journal: RunJournal) -> None:
        body = responses.failure("invoke_failed", UNREADABLE)
        result = None if journal.run.park else result_for(_owner(journal), body, final=True)
        await self._store.retry.call(partial(journal.commit, None, result, CommitOptions(outcome=body)))

    async def notice_of_forget(self, ticket: Ticket, ended: list[list[Event]]) -> Notice | None:
        """What to tell of the session's run, which a forget ends with no commit. Its journal is added to `ended`."""
        try:
            run = (status := await self._store.ledger.status(ticket.session)).run
        except LedgerDamaged:
            return None
        if not (run and run.progress and run.requested < max(ticket.position, status.forgotten)):
            return Notice("none", b"")
        try:
            events, state = decode_run(await self._store.ledger.journal(ticket.session, run.id))
        except (Unreadable, LedgerDamaged):
            return Notice(f"{run.id} {run.progress}", b"")
        ended.append(events)
        if state.parks and waits(state.start):
            await self._arm_to_tell(state)
        parts = (
            for_results(state.start, f"{run.id} ended", parked=True)
            if run.park and self.streams.results
            else {}
        )
        if self.streams.audit:
            parks, journal = state.parks, UnstoredJournal(events)
            while state.phase != "ended":  # A write in doubt parks the run first.
                Turn(state, journal).stop(cancelled())
            parts |= for_audit(journal, parks)
        return Notice(f"{run.id} {run.progress}", dumps(parts) if parts else b"")

    def tidy_after_forget(self, ended: list[list[Event]]) -> None:
        for events in ended:
            self._store.timers.disarm(timers_of(state := fold(events)))
            self._store.index.stop_running(state.start)
            self._store.index.unpark(state.start, events)


def _owner(journal: RunJournal) -> Ticket:
    """Stands for the dispatch whose run is being closed."""
    return Ticket(journal.lease.ticket.session, journal.run.dispatch, journal.run.position, 0, "")
