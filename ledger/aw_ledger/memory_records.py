"""What the ledger in memory keeps. `lua/session.lua` explains the fields."""

from collections import deque
from dataclasses import dataclass, field

from aw_ledger.ledger import Result, Run, Ticket
from aw_ledger.memory_aside import AsideLine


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

    @property
    def progress(self) -> int:
        return self.run.progress if self.run else 0

    def unfinished_by(self, dispatch: str) -> bool:
        return bool(self.run and self.run.progress and not self.run.park and self.run.dispatch == dispatch)

    def leave(self, dispatch: str) -> None:
        self.queue.pop(dispatch, None)
        if self.run and self.run.dispatch == dispatch and not self.run.progress:
            self.run = None

    def close_run(self, dispatch: str) -> None:
        self.queue.pop(dispatch, None)
        self.run, self.heeded = None, None

    def is_gone(self, lapsed: int, now: int, lease: int) -> bool:
        if lapsed > now:
            return False
        if self.noticed < lapsed:
            self.noticed = now
        return now >= self.noticed + lease

    def last_turns(self, turns: int) -> list[bytes]:
        return [self.history[-i] for i in range(min(turns, len(self.history)), 0, -1)]
