"""Gets a dispatch its session's lease, in its turn, or else a verdict. `rules/admit.py` has the rules."""

import asyncio
from dataclasses import replace
from functools import partial
from typing import Protocol

from aw_ledger.errors import LedgerUnavailable
from aw_ledger.records import Begun, Claim, Held, Mode, SetAside, StreamView, Ticket, Wait
from aw_serve.dispatch.rules import admit
from aw_serve.dispatch.rules.admit import AskAgain, Circumstances, Unrecorded, WaitHere
from aw_serve.dispatch.rules.due import aside_for, has_time
from aw_serve.dispatch.rules.verdicts import LeftAside, PutBack, Verdict
from aw_serve.dispatch.work import Attempt, now
from aw_serve.sessions.lease import Lease
from aw_serve.sessions.retry import RETRY_SECONDS
from aw_serve.sessions.store import SessionStore
from aw_serve.sharing.line import Spot
from aw_serve.sharing.place import Place

HAND_BACK_SECONDS = 5
"""However short its lease, a replica needs this long to find that it alone can't reach Redis, and hand a run back."""

Admitted = Lease | Unrecorded | Verdict


class Stream(Protocol):
    """See `StreamView`."""

    @property
    def ack_wait(self) -> float: ...

    @property
    def behind(self) -> float: ...


class Admission:
    """Admits one dispatch. A lease comes with the session's last `turns` turns."""

    def __init__(
        self, store: SessionStore, stream: Stream, attempt: Attempt, place: Place, turns: int
    ) -> None:
        self.ticket: Ticket = place.spot.ticket
        """The latest ticket. Each lease has a token of its own."""
        self._store, self._retry, self._stream = store, store.retry, stream
        self._attempt, self._dispatch, self._place, self._turns = attempt, attempt.dispatch, place, turns
        self._just_recalled, self._is_suspect = self._dispatch.recalled, False
        self.has_had_lease = False
        self._waiting_since: int | None = None
        self._ahead, self._moved_at = -1, 0.0

    @property
    def waits_for_ledger(self) -> bool:
        begun = self.has_had_lease or bool(self._attempt.unconfirmed_writes)
        return admit.waits_for_ledger(self._dispatch, policy_waits=self._retry.waits, may_have_begun=begun)

    async def admit(self) -> Admitted:
        """This is called again if the lease is lost, or is spent on closing another dispatch's run."""
        self.ticket = replace(self.ticket, token=self._store.new_token())
        if now() < self._dispatch.cutoff:
            try:
                async with asyncio.timeout_at(self._dispatch.cutoff):
                    return await self._wait()
            except TimeoutError:
                pass
            finally:
                self._place.stop_waiting()
        return await self._last_look()

    async def _wait(self) -> Admitted:
        step: Admitted | AskAgain = AskAgain(set_aside=self._place.is_bound_to_wait)
        while isinstance(step, AskAgain):
            if step.pause:
                await self._place.sleep(step.pause)
            if self._retry.hands_back:
                return PutBack()
            if earlier := self._place.spot.obstacle(stalled_too=self.waits_for_ledger):
                step = await self._wait_behind(earlier)
                continue
            try:
                step = await self._ask(step.set_aside)
            except LedgerUnavailable as error:
                step = await self._wait_for_ledger(error)
            self._place.check_limits()
        return step

    async def _ask(self, set_aside: bool) -> Admitted | AskAgain:
        place = self._place
        if set_aside and (reference := self._reference()):
            aside = partial(aside_for, self._dispatch, reference, now(), self._stream.ack_wait)
            with place.leaving():
                answer = await self._begin(aside(ahead=place.backlog_ahead, paid=place.counted_against_rate))
                if isinstance(answer, SetAside):
                    return LeftAside() if await place.set_aside(answer.hints) else AskAgain()
        else:
            answer = await self._begin("take" if place.can_run and self._may_run_beside_others() else "queue")
        assert not isinstance(answer, SetAside)
        if isinstance(answer, Claim):
            return await self._take(answer)
        if isinstance(answer, Wait):
            return await self._wait_in_queue(answer)
        step = admit.when_turned_away(self._dispatch, answer, self._here())
        return await self._wait_in_queue(step) if isinstance(step, Wait) else step

    async def _begin(self, mode: Mode) -> Begun:
        ack_wait, recalled, self._just_recalled = self._stream.ack_wait, self._just_recalled, False
        too_short_by = max(0, HAND_BACK_SECONDS - ack_wait - self._store.lease_seconds)
        view = StreamView(ack_wait, self._stream.behind + too_short_by)
        answer = await self._store.ledger.begin(
            self.ticket, mode, view, turns=self._turns, waiting_since=self._waiting_since, recalled=recalled
        )
        self._place.spot.reach_ledger(queued=isinstance(answer, Claim | Wait | SetAside))
        if isinstance(answer, Wait):
            self._waiting_since = answer.since
        return answer

    async def _take(self, claim: Claim) -> Lease | AskAgain:
        lease = self._lease(claim)
        self._is_suspect = lease.claim.crashes >= admit.SUSPECT_CRASHES
        if self._may_run_beside_others():
            return lease
        # A suspect waits with no lease, so that another suspect's crash doesn't count against it.
        await self._retry.call(partial(self._store.ledger.release, self.ticket, keep_place=True))
        self.ticket = replace(self.ticket, token=self._store.new_token())
        return AskAgain()

    def _lease(self, claim: Claim) -> Lease:
        self.has_had_lease = True
        return Lease(self.ticket, replace(claim, crashes=max(claim.crashes, self._dispatch.lost_deliveries)))

    def _may_run_beside_others(self) -> bool:
        return not self._is_suspect or self._place.run_alone()

    async def _wait_in_queue(self, wait: Wait) -> Verdict | AskAgain:
        place, new_turn = self._place, not (wait.recovers or self._dispatch.resumes)
        if wait.interrupted:
            self._store.renewer.alert_holder(wait.interrupted)
        place.stop_running_alone()
        ready = wait.ready and (not self._is_suspect or place.could_run_alone)
        if await place.try_to_run(
            session_ready=ready, new_turn=new_turn, can_set_aside=bool(self._reference())
        ):
            return AskAgain()
        if not await place.join_tenants_queue(may_refuse=wait.joined and new_turn):
            return admit.RATE_LIMITED
        step = admit.when_queued(self._dispatch, wait, ready, self._here())
        if isinstance(step, AskAgain):
            place.step_back()
        if not isinstance(step, WaitHere):
            return step
        if wait.ahead != self._ahead:
            self._ahead, self._moved_at = wait.ahead, now()
        next_in_line = place.spot.is_first and (self._is_suspect or not ready)
        pause = admit.poll_seconds(
            self._store.lease_seconds, next_in_line=next_in_line, unmoved_for=now() - self._moved_at
        )
        lacks_only_a_slot = ready and place.permitted
        # A message that is back only because its deadline is near doesn't go ahead of those that are set aside.
        yields = place.backlog_can_run and self._dispatch.source.sets_aside
        place.wait_long(could_run=lacks_only_a_slot)
        await place.sleep(pause, want_slot=lacks_only_a_slot and not yields)
        return AskAgain()

    async def _wait_behind(self, earlier: Spot) -> PutBack | AskAgain:
        self._place.spot.stall()
        if earlier.stage == "barrier" or not earlier.holds_slot():
            # Then other sessions can be served meanwhile.
            self._place.give_up_slot()
            self._place.wait_long()
        return AskAgain(RETRY_SECONDS) if self._place.has_room else PutBack(admit.PUT_BACK_SECONDS)

    async def _wait_for_ledger(self, error: LedgerUnavailable) -> PutBack | Unrecorded | AskAgain:
        place, waits = self._place, self.waits_for_ledger
        self._retry.note(error)
        place.spot.stall()
        if waits and (error.partial or not self._retry.waits):  # Then other requests can run.
            place.step_back()
            place.wait_long()
        step = admit.when_ledger_is_away(self._dispatch, self._here(), waits=waits)
        if not isinstance(step, WaitHere):
            return step
        await place.sleep(RETRY_SECONDS, want_slot=not waits)
        if waits:
            place.vacate(error)
        return AskAgain()

    async def _last_look(self) -> Admitted:
        """The dispatch's time is up. It takes the lease only to close a run of its own."""
        dispatch, ledger = self._dispatch, self._store.ledger
        try:
            async with asyncio.timeout(dispatch.time_to_answer(now())):
                if self._attempt.unconfirmed_writes and ledger.replicates:
                    await ledger.status(dispatch.session, sure=True)
                answer = await self._begin("own_run_only")
        except (TimeoutError, LedgerUnavailable):
            may_have_a_run = self._attempt.unconfirmed_writes or (dispatch.resumes and self.has_had_lease)
            answer = Held(0) if may_have_a_run and self.waits_for_ledger else "nothing"
        if isinstance(answer, Claim):
            return self._lease(answer)
        return admit.at_cutoff(
            dispatch, "nothing" if isinstance(answer, Wait | SetAside) else answer, self._store.lease_seconds
        )

    def _reference(self) -> str | None:
        """Set if the request can be set aside now."""
        return self._place.reference if has_time(self._dispatch, now()) else None

    def _here(self) -> Circumstances:
        place = self._place
        return Circumstances(
            now=now(),
            lease_seconds=self._store.lease_seconds,
            ack_wait=self._stream.ack_wait,
            has_slot=place.has_slot,
            permitted=place.permitted,
            can_set_aside=bool(self._reference()),
            crowded=place.is_crowded,
            has_room=place.has_room,
        )
