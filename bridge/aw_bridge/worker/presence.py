"""Keeps a replica whose ledger is its own from serving beside another, since each would run a duplicate afresh.

A replica is present for as long as it has certain subscriptions, so NATS itself knows: a stalled replica is still
there, and a killed one is gone at once. A replica subscribes before it looks for others, so of two that start
together at least one sees the other. One that sees another unsubscribes, and tries again after a random pause.

There is a subject for each value of each bit of a replica's random id. Asking on the subjects of the opposite values
reaches every other replica, but never the asker, nor a dead connection of its own that the server still holds.
"""

import asyncio
import math
import random
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from aw_bridge.connection.patience import patience
from aw_bridge.connection.socket import DENIED, Socket
from aw_bridge.jetstream.topology import Topology
from aw_bridge.protocol.frames import Frame

Coexistence = Literal["alone", "visible", "hidden"]
"""A replica serves only while no other does; or it serves regardless, and others can find it; or they can't."""
_BITS = 32
_ANSWER_SECONDS = 1
_LOOK_SECONDS = 0.5
_SPREAD_SECONDS = 0.2
"""How long a subscription takes to reach a cluster's other servers."""
_RETURN_SECONDS = 3
"""How long to wait for a replica that may only have lost its connection, and may come back with its ledger."""


@dataclass(frozen=True, slots=True)
class _Rival:
    name: str
    since: float | None
    """When the rival began to serve, in seconds since the epoch. None while it only wants to."""


_ANSWER = TypeAdapter(_Rival)
_UNKNOWN = _Rival("", None)
_SILENT = _Rival("that one, which is connected but doesn't answer", math.inf)


class Presence:
    """`on_ousted` is called when a replica that is serving must stop."""

    def __init__(
        self, topology: Topology, name: str, coexistence: Coexistence, on_ousted: Callable[[], None]
    ) -> None:
        self.fault: str | None = None
        """Why the replica may not serve, once it has looked."""
        self._name, self._coexistence, self._on_ousted = name, coexistence, on_ousted
        bits = [secrets.randbits(1) for _ in range(_BITS)]
        self._ours, self._theirs = (
            [f"{root}.{place}.{bit ^ flip}" for root in topology.presence for place, bit in enumerate(bits)]
            for flip in (0, 1)
        )
        self._nobodys = f"{topology.presence[0]}.nobody".encode()
        self._since: float | None = None if coexistence == "alone" else 0
        self._follows = False
        """Another replica has served since this one last did."""

    @property
    def may_serve(self) -> bool:
        return self._since is not None

    async def run(self, socket: Socket) -> None:
        """Run for as long as the connection lasts."""
        if self._coexistence == "visible":
            await self._show(socket)
        while self._coexistence == "alone":
            await self._outwait_rivals(socket)
            subscriptions = await self._show(socket)
            await socket.confirm()
            await asyncio.sleep(_SPREAD_SECONDS)
            if not await self._find_rival(socket):
                await self._serve_until_ousted(socket)
            for sid in subscriptions:
                socket.unsubscribe(sid)
                socket.forget(sid)
            await asyncio.sleep(random.uniform(0, 2 * _LOOK_SECONDS))

    async def stand_in(self, socket: Socket) -> None:
        """Be present on a second connection too, which another thread runs."""
        if self._coexistence == "alone" and self.may_serve:
            await self._show(socket)

    async def _show(self, socket: Socket) -> list[int]:
        def answer(frame: Frame) -> None:
            if frame.reply.startswith(b"_INBOX.") and len(frame.reply) < 256:
                socket.send(frame.reply, _ANSWER.dump_json(_Rival(self._name, self._since)))

        return [await socket.subscribe(subject, answer) for subject in self._ours]

    async def _outwait_rivals(self, socket: Socket) -> None:
        seen_at = time.monotonic()
        while True:
            if rival := await self._find_rival(socket):
                seen_at = time.monotonic()
                self._give_way(rival)
            elif not self._follows or time.monotonic() > seen_at + _RETURN_SECONDS:
                return
            await asyncio.sleep(random.uniform(0.5, 1) * _LOOK_SECONDS)

    async def _serve_until_ousted(self, socket: Socket) -> None:
        """A replica with Redis may start at any time, and each half of a split cluster may have had its own."""
        since = self._since = time.time()
        self.fault, self._follows = None, False
        try:
            while not (rival := await self._find_rival(socket)) or rival.since is None or rival.since > since:
                await asyncio.sleep(_LOOK_SECONDS)
        finally:
            self._since = None
        self._give_way(rival)
        self._on_ousted()

    def _give_way(self, rival: _Rival) -> None:
        if rival.since is not None:
            self._follows = True
            self.fault = (
                "another replica is serving, and with no Redis a duplicate would run in both:"
                f" set GREENTIC_AW_REDIS_URL, or stop {rival.name:.200}"
            )

    async def _find_rival(self, socket: Socket) -> _Rival | None:
        """The server says at once that a subject has no subscriber. So silence means that it has a stalled one."""
        answers, controls = asyncio.Queue[Frame](), list[Frame]()
        inbox, control = socket.listen(answers.put_nowait), socket.listen(controls.append, self._nobodys)
        try:
            socket.send(self._nobodys, reply=control)
            for subject in self._theirs:
                socket.send(subject.encode(), reply=inbox)
            async with patience(_ANSWER_SECONDS):
                for _ in self._theirs:
                    if not (frame := await answers.get()).status:
                        with suppress(ValidationError):
                            return _ANSWER.validate_json(frame.body)
            return None
        except TimeoutError:
            if denied := any(frame.status == DENIED for frame in controls):
                self.fault = "can't look for other replicas: let this user publish to _INBOX.>"
            if denied or not await socket.confirm():
                return _UNKNOWN
            # With no answer on a subject that is nobody's, some client listens to all, and silence means nothing.
            return _SILENT if controls else None
        finally:
            socket.stop_listening(inbox)
            socket.stop_listening(control)
