"""Keeps up with the sessions that have listeners. `dispatch/broadcast.py` is the other end.

Replicas publish what happens, and NATS may lose any of that. So each feed also checks the ledger now and then.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from aw_bridge.connection.link import Link
from aw_bridge.connection.socket import Socket
from aw_bridge.jetstream.topology import Topology
from aw_bridge.protocol.frames import Frame
from aw_digits import loads
from aw_ledger.errors import LaterFormat, LedgerDamaged, LedgerUnavailable
from aw_ledger.records import Run as OpenRun
from aw_serve.console.streams.view import RunView
from aw_serve.dispatch.broadcast import WATCH_SECONDS
from aw_serve.queries.kept import find_run
from aw_serve.record.values import RecordUnavailable
from aw_serve.sessions.names import is_side_turn
from aw_serve.sessions.stores import Stores

CHECK_SECONDS = 10
MOST_UNREAD = 64
"""A listener that is this many runs behind is cut off. It can carry on from its last event's id."""
STORE_FAULTS = (LedgerUnavailable, LedgerDamaged, LaterFormat, RecordUnavailable)
_FIRST_CHECK_SECONDS, _LEAST_PAUSE = 1, 0.1
_TAGS_IN_ONE = 2000
_ANSWER_SECONDS = 0.5


class Listener:
    """Holds the runs that have changed, and never their events. So a listener that doesn't read costs little."""

    def __init__(self, feed: "SessionFeed") -> None:
        self.feed, self.cut_off = feed, False
        self._changed, self._woken = dict(feed.at_work), asyncio.Event()

    def note(self, view: RunView) -> None:
        self.cut_off |= len(self._changed) >= MOST_UNREAD
        if not self.cut_off:
            self._changed[view.run_id] = view
        self.wake()

    def wake(self) -> None:
        self._woken.set()

    async def changes(self, seconds: float) -> list[RunView]:
        """Wait for a change or a `wake`, for at most that long."""
        if not self._changed:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._woken.wait()
        self._woken.clear()
        changed, self._changed = self._changed, {}
        return sorted(changed.values(), key=lambda view: view.started)


class SessionFeed:
    def __init__(self, session: str, stores: Stores, feeds: "Feeds") -> None:
        self.session, self._stores, self._feeds = session, stores, feeds
        self.listeners: set[Listener] = set()
        self.at_work: dict[str, RunView] = {}
        self._open_run: OpenRun | None = None
        self._run_ids: set[str] | None = None
        """What the ledger had at the last check."""
        self._behind, self._checking = asyncio.Event(), asyncio.Lock()
        self.task = asyncio.create_task(self._keep_checking())

    def hear(self, message: dict[str, Any]) -> None:
        view = self.at_work.get(message["run_id"]) or RunView(message["run_id"])
        if not view.take_message(message):
            self.catch_up()
        self._share(view)

    def catch_up(self) -> None:
        self._behind.set()

    async def load(self, run_id: str) -> RunView:
        """The run as the stores have it, with what its replica has said since."""
        view = self.at_work.setdefault(run_id, RunView(run_id))
        if (run := await find_run(self._stores, run_id)) and run.state:
            view.take_journal(run)
        self._share(view)
        return view

    async def begin(self) -> None:
        """Note where the session stands. From then on, no change goes unnoticed."""
        if self._run_ids is None:
            await self._check()

    def _share(self, view: RunView) -> None:
        self.at_work[view.run_id] = view
        if view.response or view.gone:
            del self.at_work[view.run_id]
        for listener in self.listeners:
            listener.note(view)

    async def _keep_checking(self) -> None:
        pause = _FIRST_CHECK_SECONDS  # A run may have ended just before its replica heard of this feed.
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._behind.wait()
            is_behind, pause = self._behind.is_set(), CHECK_SECONDS
            self._behind.clear()
            try:
                await self._check(reload=is_behind)
            except STORE_FAULTS:
                pause = _FIRST_CHECK_SECONDS
            if is_behind:
                self._feeds.announce("join", [self.session])
                await asyncio.sleep(_LEAST_PAUSE)

    async def _check(self, *, reload: bool = False) -> None:
        async with self._checking:
            at_work, ledger = {*self.at_work}, self._stores.ledger
            status, run_ids = await ledger.status(self.session), await ledger.run_ids(self.session)
            changed = set() if self._run_ids is None else run_ids - self._run_ids
            if status.run != self._open_run:
                changed |= {run.id for run in (status.run, self._open_run) if run}
            for run_id in sorted(changed | (at_work if reload or not status.leased else set())):
                view = await self.load(run_id)
                is_parked_beside = status.run and status.run.park and is_side_turn(run_id)
                may_go_on = status.leased or is_parked_beside or (status.run and status.run.id == run_id)
                if not (view.response or may_go_on):
                    view.gone = True
                    self._share(view)
            self._open_run, self._run_ids = status.run, run_ids


class Feeds:
    def __init__(self, link: Link, topology: Topology, stores: Stores) -> None:
        self._link, self._topology, self._stores = link, topology, stores
        self._feeds: dict[str, SessionFeed] = {}
        self.stopping = False

    @contextmanager
    def listen(self, session: str) -> Iterator[Listener]:
        """A replica that is at work in the session is asked for what it has said so far."""
        if not (feed := self._feeds.get(session)):
            feed = self._feeds[session] = SessionFeed(session, self._stores, self)
            self.announce("join", [session])
        feed.listeners.add(listener := Listener(feed))
        try:
            yield listener
        finally:
            feed.listeners.remove(listener)
            if not feed.listeners:
                self._feeds.pop(session).task.cancel()

    async def unstored_runs(self, session: str) -> list[RunView]:
        """The session's runs that are at work. A run stores nothing before its first tool call, so ask its replica."""
        status = await self._stores.ledger.status(session)
        if not status.leased or (status.run and status.run.progress and not status.run.park):
            return []
        with self.listen(session) as listener, suppress(TimeoutError):
            async with asyncio.timeout(_ANSWER_SECONDS):
                while not (views := [view for view in await listener.changes(_ANSWER_SECONDS) if view.told]):
                    pass
                return views
        return []

    async def serve(self, socket: Socket) -> None:
        """For each connection to NATS."""
        await socket.subscribe(f"{self._topology.feeds}.*", self._hear)
        for feed in self._feeds.values():
            feed.catch_up()
        while True:
            await asyncio.sleep(WATCH_SECONDS / 3)
            self.announce("watch", [*self._feeds])

    def announce(self, word: str, sessions: list[str]) -> None:
        for first in range(0, len(sessions), _TAGS_IN_ONE):
            if socket := self._link.socket:
                socket.send(
                    self._topology.news.encode(),
                    " ".join([word, *sessions[first : first + _TAGS_IN_ONE]]).encode(),
                )

    def stop(self) -> None:
        """End the streams that a listener can pick up from another console."""
        self.stopping = True
        for listener in (listener for feed in self._feeds.values() for listener in feed.listeners):
            listener.wake()

    def _hear(self, frame: Frame) -> None:
        session = frame.subject.rpartition(b".")[2].decode("latin-1")
        if session == "hello":  # A replica has connected, and knows of no listener.
            self.announce("watch", [*self._feeds])
        elif feed := self._feeds.get(session):
            with suppress(ValueError, LookupError, TypeError):  # Anyone may have published there.
                feed.hear(loads(frame.body))
