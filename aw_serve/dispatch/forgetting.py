"""Carries out a forget: in the ledger, the object store and the record, and then in the streams."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import structlog

from aw_bridge.connection.errors import Denied, Unavailable
from aw_ledger.errors import LedgerDamaged
from aw_ledger.records import Ticket, time_of
from aw_ledger.users import owner_of
from aw_runtime.core.events import Event
from aw_runtime.core.values import clean
from aw_serve.attachments.uploads import Uploads
from aw_serve.dispatch.commit import Committer
from aw_serve.dispatch.notices import Notifier
from aw_serve.dispatch.rules.settle import TOMBSTONE
from aw_serve.dispatch.work import Attempt
from aw_serve.record.values import Scope
from aw_serve.sessions.control import Control
from aw_serve.sessions.queries import is_with_a_person
from aw_serve.sessions.retry import LAST_CHANCE_SECONDS
from aw_serve.sessions.shared_forget import forget_turns
from aw_serve.sessions.store import SessionStore
from aw_serve.sessions.stores import Stores
from aw_serve.sessions.users import scope_of
from aw_serve.sharing.fleet import Fleet
from aw_serve.streams.eraser import Forget, StreamEraser

log = structlog.get_logger()
_PAUSES = (0.5, 1, 2, 4)
"""The seconds between attempts at a stream. One that is still away is left as it is, and the response says so."""
_DAMAGED = "a session that the user shares with others is damaged, so it has to be forgotten by its id"
_COUNTED = ("sessions", "runs", "facts", "dead_letters", "results", "audit")


@dataclass(slots=True)
class _Progress:
    attempt: Attempt
    ticket: Ticket
    sessions: set[str] = field(default_factory=set)
    runs: set[str] = field(default_factory=set)
    counts: Counter[str] = field(default_factory=Counter)
    not_erased: dict[str, str] = field(default_factory=dict)

    def output(self) -> dict[str, Any]:
        counts = self.counts | Counter(sessions=len(self.sessions), runs=len(self.runs))
        erased = {"forgotten": bool(counts), "erased": {name: counts[name] for name in _COUNTED}}
        return erased | {"not_erased": self.not_erased} if self.not_erased else erased


class Forgetter:
    """Every step is safe to repeat, so a forget that fails part way is simply delivered again."""

    def __init__(
        self,
        store: SessionStore,
        committer: Committer,
        notifier: Notifier,
        fleet: Fleet,
        uploads: Uploads,
        eraser: StreamEraser,
    ) -> None:
        self._store, self._ledger, self._call = store, store.ledger, store.retry.call
        self._committer, self._notifier, self._fleet = committer, notifier, fleet
        self._uploads, self._eraser, self._control = uploads, eraser, Control(store, committer.close_run)
        self._searches: set[asyncio.Timeout] = set()
        self._stop_at: float | None = None

    def hand_over(self) -> None:
        """The replica is stopping, and a search of the streams can take minutes. Another replica will repeat it."""
        self._stop_at = asyncio.get_running_loop().time() + LAST_CHANCE_SECONDS
        for search in self._searches:
            search.reschedule(self._stop_at)

    async def forget(self, attempt: Attempt, ticket: Ticket, marked: Callable[[], None]) -> dict[str, Any]:
        """Returns the response's output. `marked` is called once no request can overtake the forget."""
        user, position = attempt.dispatch.user, ticket.position
        progress = _Progress(attempt, replace(ticket, user=user))
        if user:
            erase_facts = partial(self._ledger.notebook.erase_facts, owner_of(user), position)
            progress.counts["facts"] = await self._call(erase_facts)
        await self._erase_session(progress, ticket.session, "", marked)
        scope = await self._call(partial(scope_of, self._store.stores, ticket.session, user, position))
        for session in sorted(scope.whole - {ticket.session}):
            # Should anything be left, a later forget has to find the session, and by then the record won't have it.
            await self._call(partial(self._ledger.users.list_session, user, session))
            if not await self._erase_session(progress, session, user, lambda: None):
                scope = replace(scope, whole=scope.whole - {session}, shared=scope.shared | {session})
        for session in sorted(scope.shared):
            await self._erase_turns(progress, session, set())
        await self._erase_record(progress, scope)
        # Whoever stores a message after the search must learn of the forget, and not ask a replaced master.
        await asyncio.sleep(self._ledger.stale_seconds())
        try:
            async with asyncio.timeout_at(self._stop_at) as search:
                self._searches.add(search)
                await self._erase_streams(progress, scope)
        except TimeoutError:
            raise Unavailable("the replica is stopping") from None
        finally:
            self._searches.discard(search)
        return progress.output()

    async def _erase_session(
        self, progress: _Progress, session: str, user: str, marked: Callable[[], None]
    ) -> bool:
        """Returns False, and erases nothing, if the session is to be `user`'s alone and another user has come."""
        ticket = replace(progress.ticket, session=session, user=user)
        runs = await self._call(partial(self._run_ids, session))
        notice = partial(self._committer.notice_of_forget, ticket, ended := list[list[Event]]())
        if (found := await self._control.forget(ticket, TOMBSTONE, marked, notice)) == "shared":
            return False
        self._committer.tidy_after_forget(ended)
        marked()
        if not await self._call(partial(is_with_a_person, Stores(self._ledger), session)):
            await self._call(
                partial(self._store.index.release, session, progress.attempt.dispatch.request.tenant)
            )
        progress.runs |= runs
        if await self._erase_uploads(progress, session, None) or found == "erased":
            progress.sessions.add(session)
        return True

    async def _erase_turns(self, progress: _Progress, session: str, known: set[str]) -> None:
        ticket = replace(progress.ticket, session=session, token=self._store.new_token())
        notice = partial(self._committer.notice_of_forget, ticket, ended := list[list[Event]]())
        try:
            runs, files = await forget_turns(self._store, ticket, TOMBSTONE, notice, known)
        except LedgerDamaged:
            return _note_left(progress, "sessions", _DAMAGED)
        self._committer.tidy_after_forget(ended)
        progress.runs |= runs
        if objects := [file.object for file in files if file.object]:
            await self._erase_uploads(progress, session, objects)
        return None

    async def _run_ids(self, session: str) -> set[str]:
        try:
            return await self._ledger.run_ids(session)
        except LedgerDamaged:
            return set()

    async def _erase_uploads(self, progress: _Progress, session: str, only: list[str] | None) -> bool:
        try:
            return await self._uploads.forget(session, time_of(progress.ticket.position), only)
        except Denied as error:
            _note_left(progress, "attachments", error)
            return False

    async def _erase_record(self, progress: _Progress, scope: Scope) -> None:
        if not (record := self._store.record):
            return
        for session, runs in (await record.forget(scope, progress.ticket.position)).items():
            if session in scope.shared and runs - progress.runs:
                await self._erase_turns(progress, session, runs)
            progress.runs |= runs
            progress.sessions |= {session} if runs and session in scope.whole else set()
        if scope.user:
            progress.counts |= Counter(
                facts=await record.forget_facts(owner_of(scope.user), progress.ticket.position)
            )

    async def _erase_streams(self, progress: _Progress, scope: Scope) -> None:
        dispatch = progress.attempt.dispatch
        for session in sorted(scope.whole | scope.shared):
            await self._send_notices(progress, session)
        forget = Forget(scope, progress.ticket.position, progress.runs)
        about = {"tenant": dispatch.request.tenant, "env": dispatch.request.env}
        about |= {"by": clean(by[:256])} if isinstance(by := dispatch.given.get("by"), str) and by else {}
        for kind in self._eraser.streams:
            erase = (
                partial(self._eraser.erase_audit, forget, about, always=progress.output()["forgotten"])
                if kind == "audit"
                else partial(self._eraser.erase, kind, forget)
            )
            try:
                progress.counts[kind] = await _with_retries(erase)
            except Unavailable as error:
                _note_left(progress, kind, error)

    async def _send_notices(self, progress: _Progress, session: str) -> None:
        """What is still to be told of the erased runs has to reach the streams before they are searched."""
        dispatch = progress.attempt.dispatch
        if dispatch.source.redelivers and session != dispatch.session:
            await self._fleet.list_next(dispatch.request.tenant, session)
        with suppress(LedgerDamaged):
            await self._notifier.send(session)


async def _with_retries(erase: Callable[[], Awaitable[int]]) -> int:
    for pause in _PAUSES:
        try:
            return await erase()
        except Denied:
            raise
        except Unavailable:
            await asyncio.sleep(pause)
    return await erase()


def _note_left(progress: _Progress, place: str, error: Unavailable | str) -> None:
    progress.not_erased[place] = str(error)
    log.warning(
        "a forget left something",
        place=place,
        tenant=progress.attempt.dispatch.request.tenant,
        error=str(error),
    )
