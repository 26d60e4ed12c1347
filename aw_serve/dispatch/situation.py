"""Reads all that `decide` goes by, and the history that the turn would have."""

import time
from dataclasses import replace
from functools import partial

from aw_bridge.connection.errors import Unavailable
from aw_bridge.protocol.letters import Letter
from aw_ledger.errors import LedgerDamaged
from aw_ledger.limits import MAX_HISTORY
from aw_runtime.core.attachments import InvalidAttachment
from aw_runtime.core.codec import Unreadable, decode_turn
from aw_runtime.core.history import History, is_with_human, lacks_turns, turns_to_load
from aw_runtime.core.messages import Attachment
from aw_runtime.core.spec import AgentSpec
from aw_runtime.core.state import State
from aw_serve.attachments.store import UNREADABLE, AttachmentStore
from aw_serve.dispatch.agents import Agents
from aw_serve.dispatch.rules.decide import Situation, carries_on
from aw_serve.dispatch.rules.identity import Dispatch
from aw_serve.dispatch.rules.verdicts import EXPIRED, Refuse, given_up, invalid_request
from aw_serve.dispatch.work import now
from aw_serve.sessions.journal import RunJournal
from aw_serve.sessions.store import SessionStore


class SituationReader:
    def __init__(self, store: SessionStore, attachments: AttachmentStore) -> None:
        self._store, self._attachments = store, attachments

    async def read(
        self, dispatch: Dispatch, journal: RunJournal, agents: Agents
    ) -> tuple[Situation, History]:
        lease = journal.lease
        found = Situation(lease.claim.run, crashes=lease.claim.crashes, wall_now=time.time())
        history: History = []
        try:
            found = replace(found, state=await journal.load())
            if found.state and carries_on(dispatch, found.run):
                found, history = await self._for_open_run(dispatch, found, found.state, agents)
            elif not dispatch.resumes:
                found, history = await self._for_new_run(dispatch, found, lease.claim.history, agents)
        except Unreadable as error:
            found = replace(found, unreadable=error)
        return replace(found, run=replace(found.run, cancel=lease.signals.cancel)), history

    async def _for_open_run(
        self, dispatch: Dispatch, found: Situation, state: State, agents: Agents
    ) -> tuple[Situation, History]:
        if not found.keeps_crashing and (found.run.park or not found.only_to_close):
            agent, fits = await agents.for_run(state, dispatch.cutoff)
            found = replace(found, agent=agent, fits=fits)
        found, only_parks = (
            replace(found, late=dispatch.is_late(now())),
            state.in_doubt and not (found.run.park or state.in_doubt.checked.has_check),
        )
        return found, [] if only_parks else await self._history(dispatch, state.start.spec, 0)

    async def _for_new_run(
        self, dispatch: Dispatch, found: Situation, claimed: list[bytes] | int, agents: Agents
    ) -> tuple[Situation, History]:
        spec = agents.spec or (AgentSpec() if dispatch.is_staff_act else None)
        history = await self._history(dispatch, spec, claimed) if spec else []
        earlier = [
            *(turn.agent for turn in history),
            *([found.state.start.spec.agent_id] if found.state else ()),
        ]
        if agents.follow_rollout(dispatch.session, earlier) and agents.spec and history:
            history = await self._history(dispatch, agents.spec, 0)
        files = (
            given_up() if found.keeps_crashing and agents.file_takers else await self.files(dispatch, agents)
        )
        return replace(found, agent=agents.condition, files=files, with_human=is_with_human(history)), history

    async def files(self, dispatch: Dispatch, agents: Agents) -> list[Attachment] | Refuse:
        """The request's attachments, if its agent's team takes any."""
        try:
            team = agents.file_takers
            return await self._attachments.receive(dispatch.request, team, dispatch.cutoff) if team else []
        except InvalidAttachment as error:
            # The rest of the message may quote the caller, so it isn't for the log.
            return invalid_request(str(error), str(error).partition(":")[0] + " is refused")
        except Unavailable as error:
            if dispatch.is_late(now()):
                letter = Letter("expired", EXPIRED) if dispatch.expired else None
                return Refuse(
                    "timeout", "The attachments weren't read in time.", transient=True, letter=letter
                )
            return Refuse(
                "invoke_failed",
                UNREADABLE,
                transient=True,
                letter=Letter("unreadable", str(error)),
                detail=str(error),
            )

    async def _history(self, dispatch: Dispatch, spec: AgentSpec, claimed: list[bytes] | int) -> History:
        """The claim has the last turns, or else their size if they were too large to come with it."""
        if isinstance(claimed, list):
            history: History = [*map(decode_turn, claimed)]
        else:
            history = await self._read_history(dispatch, turns_to_load(spec.limits), claimed)
        return (
            await self._read_history(dispatch, MAX_HISTORY) if lacks_turns(history, spec.limits) else history
        )

    async def _read_history(self, dispatch: Dispatch, turns: int, size: int = 0) -> History:
        read = partial(self._store.ledger.history, dispatch.session, turns, size)
        try:
            return [*map(decode_turn, await self._store.retry.call(read))]
        except LedgerDamaged as error:
            raise Unreadable(str(error)) from None
