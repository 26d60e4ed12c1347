"""What a ledger does. Journals, turns and results are bytes to it.

A session has one lease, at most one open run, and a queue with one entry for each dispatch.
Every call is safe to repeat, and raises LedgerUnavailable if its outcome is unknown.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, Protocol

from aw_ledger.backlog import Backlog, Hint
from aw_ledger.notes import Notebook
from aw_ledger.records import (
    Begun,
    Cancelled,
    Claim,
    Entries,
    Lifetimes,
    Mode,
    Notice,
    Result,
    Route,
    Sequel,
    Status,
    Stored,
    Ticket,
)
from aw_ledger.run_lists import RunLists
from aw_ledger.timers import Timers
from aw_ledger.usage import UsageBook


class Ledger(Protocol):
    durable: bool
    lifetimes: Lifetimes
    backlog: Backlog
    usage: UsageBook
    timers: Timers
    notebook: Notebook
    lists: RunLists

    @property
    def replicates(self) -> bool:
        """Whether what isn't plain waits for Redis's replicas."""

    async def begin(self, ticket: Ticket, mode: Mode, turns: int, ack_wait: float, behind: float) -> Begun:
        """Return the stored result, or join the queue and, at its head, take the lease.

        A claim comes with the last `turns` turns. What is ahead and has lapsed is waited for, for `ack_wait`
        and a lease, which must have passed when the replica last caught up, `behind` seconds ago. A lease
        that has lapsed goes at once to a redelivery, and to anyone else a lease after that was noticed.
        A request is set aside even if the queue is full.
        """

    async def next_aside(self, session: str, gone: str = "") -> Hint | None:
        """The first request that is set aside, if nothing is ahead of it. The one at position `gone` is dropped."""

    async def flush(self, ticket: Ticket, entries: Entries) -> bool:
        """Write to the journal. Returns whether the run has been asked to cancel."""

    async def commit(
        self,
        ticket: Ticket,
        entries: Entries,
        result: Result | None,
        turn: bytes,
        sequel: Sequel | None = None,
    ) -> bool:
        """Store it all, close the run unless it has a park, and release the lease.

        False if the run has been forgotten meanwhile: it is closed, and only a tombstone is stored.
        A requester that waits for a run which it closes is owed the result's body, or else the notice's outcome.
        """

    async def await_end(self, ticket: Ticket, route: Route) -> bytes:
        """Have a duplicate answered when its run ends. If it can't be, returns the body to answer it with now."""

    async def tell(self, session: str, run_id: str, body: bytes, heard: str = "", *, token: str = "") -> None:
        """Owe the run's requester this response, if it is still waiting, and leave the run as it is.

        The route with the key `heard` has had it already. It raises LeaseLost if a `token` isn't the last holder's.
        """

    async def notices(self, session: str, token: str) -> list[Notice]:
        """Each becomes the token's for a lease, unless it is another's."""

    async def clear_notices(self, session: str, ids: Sequence[str]) -> None: ...

    async def renew(self, ticket: Ticket, heeded: bool = False) -> bool:
        """Extend the lease. Returns whether the run has been asked to cancel, and `heeded` says that we know."""

    async def release(self, ticket: Ticket, keep_place: bool, *, sure: bool = False) -> None:
        """Give up the lease, leaving the run as it is. It doesn't count as a crash.

        With `sure`, it returns only if the lease was from the true master, and so was what was read under it.
        """

    async def leave(self, ticket: Ticket, result: Result) -> bool:
        """Leave the queue with a result. Does nothing, and returns False, if it has one or is at work."""

    async def cancel(
        self, ticket: Ticket, only: str = "", held: Ticket | None = None, why: str = ""
    ) -> Cancelled:
        """Ask the run to cancel, if it has the id `only` or, with none given, was requested before the ticket.

        From then on the ticket's dispatch means that run, and is told when it has ended. With no such run,
        the first request that is waiting is cancelled, and `held` is one that may not have joined the queue.
        The run keeps the `why` of the first cancel that reaches it.
        """

    async def seize(self, ticket: Ticket, run_id: str, patient: bool) -> Claim | None:
        """Take the lease of a run that nobody is running, to close it. If `patient`, as `begin` would."""

    async def erase(
        self, ticket: Ticket, tombstone: bytes, notice: Notice | None = None
    ) -> bool | Literal["changed"] | None:
        """Erase all that the session has stored, and refuse all that was requested before the ticket.

        The tombstone stands in for each result. Returns whether there was anything, or None while such a
        run has a holder, which has been asked to cancel.
        A `notice` is for the run that it closes, and has the id "RUN PROGRESS". If that isn't so, nothing is done.
        """

    def stale_seconds(self) -> float:
        """For how long others may still read what was just erased, from a master that has been replaced."""

    async def result(self, session: str, dispatch: str) -> Stored | None:
        """The dispatch's result, if that is final."""

    async def watch(self, session: str, dispatch: str) -> None:
        """For RETRY_SECONDS, remember whether the dispatch has had a final result, even once that has expired."""

    async def ended_at(self, session: str, dispatch: str) -> str | None:
        """The position of a watched dispatch's last final result, or "" if it has had none. None if not watched."""

    async def reopen(self, session: str, dispatch: str, position: str) -> None:
        """Let later copies of the dispatch run again, if its result was made for the message at `position`."""

    async def first_copy(self, ticket: Ticket) -> str | None:
        """The position of whichever copy of the dispatch asked this first. None once it has a final result."""

    async def status(self, session: str, *, sure: bool = False) -> Status:
        """With `sure`, neither this nor a later read is from a master that had been replaced before the call."""

    async def journal(self, session: str, run_id: str) -> bytes: ...

    async def history(self, session: str, turns: int, size: int = 0) -> list[bytes]:
        """`size` is what the claim said of it."""

    async def history_page(self, session: str, before: int, count: int) -> tuple[int, list[bytes]]:
        """The last turns whose numbers are below `before`, and the number of the first. A session's first is 1."""

    async def attach(self, ticket: Ticket, digest: str, data: bytes) -> None:
        """Keep an attachment's bytes for the session, unless the ticket's request has been forgotten."""

    async def attachment(self, session: str, digest: str, size: int) -> bytes | None:
        """It is kept for a session's lifetime after it was last read."""

    async def pass_on(self, ticket: Ticket) -> float:
        """Note that the message is left for another replica. Returns the seconds since it first was."""

    async def bind(self, name: str, value: str, seconds: float) -> str:
        """Return the name's value. A name that has none, or has this one, gets it for `seconds`."""

    async def add_tokens(self, counts: Mapping[str, int]) -> None:
        """Add to daily counts. This one is not safe to repeat."""

    async def tokens(self, counter: str) -> int: ...

    async def ping(self) -> None:
        """Raises LedgerUnavailable, which is partial if some shard answers."""

    async def check(self) -> None:
        """Like `ping`, but it also raises if a turn's writes would be refused or held."""

    async def warnings(self) -> list[str]:
        """What about the store weakens the guarantees."""

    async def aclose(self) -> None: ...
