"""Publishes the live events of the sessions that a console listens to. `console/streams/feeds.py` is the other end.

A message has the events from index `first` on, once the ledger has them, and the text of the answer that is being
written from `offset` on. A console that finds a gap reads the ledger, and joins again.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from aw_bridge.connection.link import Link
from aw_digits import dumps
from aw_runtime.core.events import Admitted, Event
from aw_runtime.core.progress import Progress
from aw_runtime.core.state import State
from aw_serve.dispatch.narration import Narrator
from aw_serve.sessions.names import tag_of

WATCH_SECONDS = 30
"""A console says again well within this time that it is listening."""
_MOST_WATCHED = 200_000


class Broadcaster:
    def __init__(self, link: Link, subject: str) -> None:
        self._link, self._subject = link, subject
        self._watched_until: dict[str, float] = {}
        """By session, the oldest first."""
        self._at_work: dict[str, RunFeed] = {}

    def watch(self, sessions: list[str], joined: bool) -> None:
        watched, now = self._watched_until, time.monotonic()
        for session in sessions:
            is_new = watched.pop(session, 0) < now
            watched[session] = now + WATCH_SECONDS
            if (joined or is_new) and (feed := self._at_work.get(session)):
                feed.publish(again=True)
        while watched and (watched[oldest := next(iter(watched))] < now or len(watched) > _MOST_WATCHED):
            del watched[oldest]

    def is_watched(self, session: str) -> bool:
        return self._watched_until.get(session, 0) > time.monotonic()

    @contextmanager
    def at_work(self, feed: "RunFeed") -> Iterator[None]:
        """While a turn runs, a console that joins its session is sent what it has missed."""
        self._at_work[feed.session] = feed
        try:
            yield
        finally:
            if self._at_work.get(feed.session) is feed:
                del self._at_work[feed.session]

    def tell_stored(self, run_id: str, journal: Sequence[Event]) -> None:
        """For a run that has been closed with no turn."""
        RunFeed(self, run_id, journal).note_stored()

    def send(self, session: str, message: dict[str, Any]) -> bool:
        """Returns False if the message is too large. It is dropped while the connection is down or congested."""
        socket = self._link.socket
        return (
            not socket
            or socket.congested
            or socket.send(f"{self._subject}.{session}".encode(), dumps(message))
        )


class RunFeed:
    """`journal` is the list to which the run's events are added."""

    def __init__(self, broadcaster: Broadcaster, run_id: str, journal: Sequence[Event]) -> None:
        self._broadcaster, self._run_id, self._journal, self.session = (
            broadcaster,
            run_id,
            journal,
            tag_of(run_id),
        )
        self._narrator: Narrator | None = None
        self._stored = self._sent = self._chars_sent = 0
        self._text: str | None = None
        """The answer that is being written."""

    def is_watched(self) -> bool:
        return self._broadcaster.is_watched(self.session)

    def note_stored(self) -> None:
        self._stored, self._text = len(self._journal), None
        self.publish()

    def watch(self, event: Event | Progress, _: State) -> None:
        if isinstance(event, Admitted) and not self._stored:  # A search or a hook may take a while.
            self.note_stored()
        if not isinstance(event, Progress):
            return
        if event.type == "model.delta":
            self._text = (self._text or "") + event.text
        else:  # The turn has stored all before this, or it has only begun, or it has no ledger.
            self._stored, self._chars_sent = len(self._journal), 0
            self._text = "" if event.type.startswith("model.") else None
        self.publish()

    def publish(self, *, again: bool = False) -> None:
        if not (self._stored and self.is_watched()):
            return
        narrator = self._narrator = self._narrator or Narrator()
        for event in self._journal[narrator.count : self._stored]:
            narrator.add(event)
        first, offset = (0, 0) if again else (self._sent, self._chars_sent)
        message: dict[str, Any] = {"run_id": self._run_id, "first": first}
        if self._text is not None:
            message["answer"] = {"offset": offset, "text": self._text[offset:], "who": narrator.who}
        news = {"told": narrator.told[first:], "about": narrator.about, "shown": narrator.shown}
        self._sent, self._chars_sent = len(narrator.told), len(self._text or "")
        if not self._broadcaster.send(self.session, message | news if news["told"] else message):
            self._broadcaster.send(self.session, message | {"first": self._sent})
