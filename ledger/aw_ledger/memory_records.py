"""What the ledger in memory keeps. `lua/session.lua` explains the fields."""

import time
from collections import deque
from dataclasses import dataclass, field, replace

from aw_ledger.memory_aside import AsideLine
from aw_ledger.records import MAX_HISTORY, Hold, Notice, Result, Run, Ticket


@dataclass(slots=True)
class Entry:
    position: str
    expires: int = 0
    crashes: int = 0
    progress: int = 0


@dataclass(slots=True)
class Kept:
    result: Result
    token: str
    at: int
    through: str
    hold: Hold = ""
    route_key: str = ""
    wall_at: float = field(default_factory=time.time)

    def answers(self, position: str) -> bool:
        return self.result.final or position <= self.through


@dataclass(slots=True)
class Forget:
    position: str = ""
    tombstone: bytes = b""
    erased: bool = False
    erasing: bool = False


@dataclass(slots=True)
class Session:
    holder: Ticket = field(default_factory=lambda: Ticket("", "", "", 0, ""))
    expires: int = 0
    run: Run | None = None
    journal: bytearray = field(default_factory=bytearray)
    queue: dict[str, Entry] = field(default_factory=dict)
    history: deque[bytes] = field(default_factory=deque)
    size: int = 0
    heeded: str | None = None
    noticed: int = 0
    forget: Forget = field(default_factory=Forget)
    aside: AsideLine = field(default_factory=AsideLine)
    scope: str = ""
    keep: int = 0
    requester: str = ""
    interrupt: str = ""
    interrupter: str = ""
    spared: str = ""
    trimmed: int = 0
    notes: dict[str, str] = field(default_factory=dict)
    routes: dict[str, bytes] = field(default_factory=dict)
    outbox: dict[str, Notice] = field(default_factory=dict)
    claims: dict[str, tuple[str, int]] = field(default_factory=dict)

    @property
    def progress(self) -> int:
        return self.run.progress if self.run else 0

    def unfinished_by(self, dispatch: str) -> bool:
        return bool(self.run and self.run.progress and not self.run.park and self.run.dispatch == dispatch)

    def leave(self, dispatch: str) -> None:
        self.queue.pop(dispatch, None)
        if self.run and self.run.dispatch == dispatch and not self.run.progress:
            self.run = None
            if self.expires and self.holder.dispatch == dispatch:  # If it has stalled, it mustn't go on.
                self.holder, self.expires = replace(self.holder, token=""), 0

    def close_run(self, dispatch: str) -> None:
        self.queue.pop(dispatch, None)
        self.run, self.heeded, self.keep = None, None, 0

    def is_cancelled(self, ticket: Ticket) -> bool:
        cancel = bool(self.run and self.run.cancel)
        ticket.why_cancelled = self.run.why_cancelled if self.run else ""
        ticket.interrupted = not cancel and self.holder.position < self.interrupt != self.spared
        return cancel

    def is_gone(self, lapsed: int, now: int, lease: int) -> bool:
        if lapsed > now:
            return False
        if self.noticed < lapsed:
            self.noticed = now
        return now >= self.noticed + lease

    def add_turn(self, turn: bytes) -> None:
        self.history.append(turn)
        self.size += len(turn)
        if len(self.history) > MAX_HISTORY:
            self.size -= len(self.history.popleft())
            self.trimmed += 1

    def last_turns(self, turns: int) -> list[bytes]:
        return [self.history[-i] for i in range(min(turns, len(self.history)), 0, -1)]
