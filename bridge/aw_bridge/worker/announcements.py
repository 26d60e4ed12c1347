"""Tells the replicas that the ledger has something new, or that a console listens to some sessions.

An announcement may be lost, and anyone may send one. So it only makes a replica ask the ledger, or publish a feed.
"""

from collections.abc import Callable
from contextlib import suppress

from aw_bridge.connection.errors import Unavailable
from aw_bridge.connection.link import Link
from aw_bridge.connection.socket import Socket
from aw_bridge.protocol.frames import Frame


class Announcements:
    def __init__(self, link: Link, subject: str, feeds: str) -> None:
        self.on_backlog: Callable[[], None] = lambda: None
        self.on_cancel: Callable[[str], None] = lambda _: None
        self.on_watch: Callable[[list[str], bool], None] = lambda *_: None
        """Called with sessions' tags, and whether a listener has just joined them."""
        self._link, self._subject, self._feeds = link, subject, feeds

    async def listen(self, socket: Socket) -> None:
        with suppress(Unavailable):
            await socket.subscribe(self._subject, self._hear)
            socket.send(f"{self._feeds}.hello".encode())  # The consoles then say what they listen to.

    def announce_backlog(self) -> None:
        """Say that there are requests to recall."""
        self._publish("backlog")

    def announce_cancel(self, run_id: str) -> None:
        self._publish(f"cancel {run_id}")

    def _publish(self, text: str) -> None:
        if socket := self._link.socket:
            socket.send(self._subject.encode(), text.encode())

    def _hear(self, frame: Frame) -> None:
        match frame.body[: 2**16].decode("latin-1").split():
            case ["backlog"]:
                self.on_backlog()
            case ["cancel", run_id]:
                self.on_cancel(run_id)
            case [("watch" | "join") as word, *sessions]:
                self.on_watch(sessions, word == "join")
