"""Replicas tell each other when the ledger has something new, so that none need wait for its next look.

An announcement may be lost, and anyone may send one. So all that it does is make a replica ask the ledger.
"""

from collections.abc import Callable
from contextlib import suppress

from aw_bridge.connection.errors import Unavailable
from aw_bridge.connection.link import Link
from aw_bridge.connection.socket import Socket
from aw_bridge.protocol.frames import Frame


class Announcements:
    def __init__(self, link: Link, subject: str) -> None:
        self.on_backlog: Callable[[], None] = lambda: None
        self.on_cancel: Callable[[str], None] = lambda _: None
        self._link, self._subject = link, subject

    async def listen(self, socket: Socket) -> None:
        with suppress(Unavailable):
            await socket.subscribe(self._subject, self._hear)

    def announce_backlog(self) -> None:
        """Say that there are requests to recall."""
        self._publish("backlog")

    def announce_cancel(self, run_id: str) -> None:
        self._publish(f"cancel {run_id}")

    def _publish(self, text: str) -> None:
        if socket := self._link.socket:
            socket.send(self._subject.encode(), text.encode())

    def _hear(self, frame: Frame) -> None:
        match frame.body[:256].decode("latin-1").split():
            case ["backlog"]:
                self.on_backlog()
            case ["cancel", run_id]:
                self.on_cancel(run_id)
