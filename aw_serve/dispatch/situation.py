"""Reads all that `decide` goes by, and the history that the turn would have."""

import time
from collections.abc import Callable
from functools import partial

from aw_ledger.errors import LedgerDamaged
from aw_ledger.records import MAX_HISTORY
from aw_runtime.core.codec import Unreadable, decode_turn
from aw_runtime.core.history import History, lacks_turns, turns_to_load
from aw_runtime.core.spec import AgentSpec
from aw_serve.dispatch.agents import Agents
from aw_serve.dispatch.decide import Situation, carries_on, given_up, only_to_close
from aw_serve.dispatch.execute import TurnExecutor
from aw_serve.dispatch.identity import Dispatch
from aw_serve.dispatch.scheduler import Place
from aw_serve.sessions.journal import RunJournal
from aw_serve.sessions.store import SessionStore


class SituationReader:
    def __init__(self, store: SessionStore, executor: TurnExecutor, clock: Callable[[], float]) -> None:
        self._store, self._executor, self._clock = store, executor, clock

    async def read(self, place: Place, journal: RunJournal, agents: Agents) -> tuple[Situation, History]:
        dispatch, claim = place.dispatch, journal.lease.claim
        found = Situation(claim.run, crashes=place.crashes(claim), now=time.time())
        try:
            state = found.state = await journal.load()
            if state:
                found.sent_at = place.ticket.sent_at
            if state and carries_on(dispatch, claim.run):
                if not found.keeps_crashing and (claim.run.park or not only_to_close(found)):
                    found.agent, found.fits = await agents.for_run(state, dispatch.cutoff)
                found.late = self._clock() >= dispatch.cutoff - 0.002
                if state.in_doubt and not claim.run.park:
                    return found, []  # It will only park.
                return found, await self._history(dispatch, state.start.spec)
            if dispatch.resumes:
                return found, []
            found.agent, spec = agents.standing, agents.spec
            if team := agents.file_takers:
                found.files = (
                    given_up(wrote=place.lost_deliveries > 0)
                    if found.keeps_crashing
                    else await self._executor.receive_files(dispatch, team)
                )
            starts = not state or state.takes_side_turns
            return found, await self._history(dispatch, spec, claim.history) if spec and starts else []
        except Unreadable as error:
            found.unreadable = error
            return found, []

    async def _history(self, dispatch: Dispatch, spec: AgentSpec, given: list[bytes] | int = 0) -> History:
        """The claim gave the turns, or else their size if they were too large to come with it."""
        if isinstance(given, list):
            history: History = [*map(decode_turn, given)]
        else:
            history = await self._read_history(dispatch, turns_to_load(spec.limits), given)
        return (
            await self._read_history(dispatch, MAX_HISTORY) if lacks_turns(history, spec.limits) else history
        )

    async def _read_history(self, dispatch: Dispatch, turns: int, size: int = 0) -> History:
        read = partial(self._store.ledger.history, dispatch.session, turns, size)
        try:
            return [*map(decode_turn, await self._store.retry.call(read))]
        except LedgerDamaged as error:
            raise Unreadable(str(error)) from None
