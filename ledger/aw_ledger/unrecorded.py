"""What sessions owe the record, which is the SQL database, and what they get from it. See `lua/lib/unrecorded.lua`."""

import asyncio
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from aw_ledger.errors import LedgerDamaged
from aw_ledger.limits import DAY, MAX_SNAPSHOT
from aw_ledger.packing import compress, expand
from aw_ledger.records import Ticket
from aw_ledger.scripts import Scripts, fields_of, text_of
from aw_ledger.transport.node import Traffic

_AT_ONCE = 500
_MARK = re.compile(r"(\d+) (\S+) (\d+) (\S*)")
_SESSION = re.compile("[0-9a-f]{24}")


class Taken(str):
    """A session that a replica has taken from the list, to record it."""

    @property
    def session(self) -> str:
        return self.partition(" ")[2]


class Owing(NamedTuple):
    taken: list[Taken]
    sessions: int
    """How many owe the record something, the taken ones included."""
    lag_seconds: float
    """For how long the first of them has."""


@dataclass(frozen=True, slots=True)
class OwedRun:
    """Of a run that is from before there was a record, or whose `mark` is damaged, only the journal is known."""

    id: str
    journal: bytes
    """As it was committed. Empty if it has been erased since."""
    mark: str = ""
    committed_at: int = 0
    """In microseconds by the ledger's clock."""
    position: str = ""
    lasting: str = ""
    """See `CommitOptions`."""


@dataclass(frozen=True, slots=True)
class Snapshot:
    session: str
    at: int
    """In microseconds by the ledger's clock."""
    forgotten: str
    in_step: bool
    runs: list[OwedRun]
    history: list[bytes]
    """Empty if the session is in step, since its new turns then follow from its runs."""
    notes: dict[str, str]


class Unrecorded:
    def __init__(self, scripts: Scripts) -> None:
        self._scripts, self._key, self._list = scripts, scripts.key, {"owing": scripts.key("owing.")}

    # The list of sessions that owe something

    async def add(self, sessions: Sequence[str]) -> None:
        """Waits for replication. Otherwise a failover could keep a run, and drop its session from the list."""
        traffic = self._scripts.traffic(replicate=True)
        await self._scripts.run("owing", self._list, traffic, add=sessions, done=(), returned=())

    async def exchange(
        self, wanted: int = 0, hold: float = 0, done: Sequence[Taken] = (), returned: Sequence[Taken] = ()
    ) -> Owing:
        """Take up to `wanted` sessions. Each is listed again after `hold` seconds, unless it is `done` by then."""
        answer = await self._scripts.run(
            "owing", self._list, add=(), done=done, returned=returned, wanted=wanted, hold_ms=int(hold * 1000)
        )
        return Owing(
            [Taken(text_of(each)) for each in answer["taken"]], answer["count"], answer["lag_ms"] / 1000
        )

    async def all_are_listed(self) -> bool:
        """Whether `list_all` has been done in the last day."""
        return bool(await self._scripts.command("EXISTS", self._key("owing.", "listed")))

    async def list_all(self) -> None:
        """List each session that isn't in step, or that owes a run and may have been dropped from the list."""
        sessions = await self.all_sessions()
        for first in range(0, len(sessions), _AT_ONCE):
            batch = sessions[first : first + _AT_ONCE]
            owes = await asyncio.gather(*map(self._may_owe, batch))
            await self.add([session for session, may_owe in zip(batch, owes, strict=True) if may_owe])
        await self._scripts.command("SET", self._key("owing.", "listed"), 1, "PX", DAY * 1000)

    async def _may_owe(self, session: str) -> bool:
        in_step = await self._scripts.command("HGET", self._key(session, "recorded"), "")
        return not in_step or bool(await self.run_ids(session))

    async def sessions_with_runs(self) -> list[str]:
        """Each session that owes a run, whether it is listed or not."""
        return [session for session in await self.all_sessions() if await self.run_ids(session)]

    async def all_sessions(self) -> list[str]:
        """Every session of which Redis has any key. This scans each master."""
        return [*filter(_SESSION.fullmatch, await self._scripts.owners(self._key("*") + "*"))]

    # One session

    async def snapshot(self, session: str, *, sure: bool = True) -> Snapshot:
        """All that the session owes, or as much as fits in one call. If `sure`, no failover can undo any of it."""
        size = MAX_SNAPSHOT // 16
        traffic: Traffic = "replicated" if sure and self._scripts.replicates else "large"
        answer = await self._scripts.run("snapshot", {"session": self._key(session)}, traffic, size)
        return Snapshot(
            session,
            answer["at"],
            text_of(answer["forgotten"]),
            "in_step" in answer,
            [
                _owed_run(text_of(id_), text_of(mark), await self._whole(session, journal))
                for id_, mark, journal in answer["runs"]
            ],
            [*map(expand, answer["history"])],
            {key: text_of(value) for key, value in fields_of(answer["notes"]).items()},
        )

    async def _whole(self, session: str, stored: bytes) -> bytes:
        """A damaged journal stays as it is, so that it holds up no other."""
        try:
            return await self._scripts.unpack(session, stored)
        except LedgerDamaged:
            return stored

    async def run_ids(self, session: str) -> set[str]:
        return {*fields_of(await self._scripts.command("HGETALL", self._key(session, "unrecorded")))}

    async def add_refusal(self, ticket: Ticket, journal: bytes) -> None:
        """Owe the record a request that had no run. The ticket's `run_id` must end with "r"."""
        keys = {
            "session": self._key(ticket.session),
            "records": self._key(ticket.session, "records"),
            "journal": self._key(ticket.session, "journal", ticket.run_id),
        }
        about = {"run_id": ticket.run_id, "position": ticket.position, "user": ticket.user}
        events = compress(journal)
        traffic = self._scripts.traffic(len(events))
        await self._scripts.run("add_refusal", keys, traffic, 0, events=events, length=len(journal), **about)

    async def clear(self, snapshot: Snapshot) -> bool:
        """The record has the snapshot. Returns whether the session owes anything more."""
        keys = {"session": self._key(snapshot.session), "records": self._key(snapshot.session, "records")}
        marks = {run.id: run.mark for run in snapshot.runs if run.mark}
        return bool(marks) and "more" in await self._scripts.run("recorded", keys, marks=marks)

    async def load(
        self,
        ticket: Ticket,
        forgotten: str,
        turns: Sequence[bytes],
        trimmed: int,
        notes: Mapping[str, str],
        lasting: Mapping[str, str],
    ) -> bool:
        """Put the session in step. Does nothing, and returns False, if its last forget is no longer `forgotten`.

        The `turns` replace its history, and come after `trimmed` earlier ones.
        """
        answer = await self._scripts.run(
            "load",
            {"session": self._key(ticket.session)},
            self._scripts.traffic(sum(map(len, turns))),
            0,
            token=ticket.token,
            forgotten=forgotten,
            turns=len(turns),
            trimmed=trimmed,
            notes=notes,
            lasting=lasting,
            **{f"turn{number}": compress(turn) for number, turn in enumerate(turns, 1)},
        )
        return "loaded" in answer

    async def fall_behind(self, session: str, run_id: str | None = None, token: str = "") -> bool:
        """Have the session loaded again at its next request, and drop its open run if that is `run_id`.

        Returns False, and keeps the run, if the lease is held by another than `token`.
        """
        keys, traffic = {"session": self._key(session)}, self._scripts.traffic(replicate=bool(run_id))
        return "at_work" not in await self._scripts.run(
            "fall_behind", keys, traffic, run_id=run_id, token=token
        )


def _owed_run(id_: str, mark: str, journal: bytes) -> OwedRun:
    if not (found := _MARK.fullmatch(mark)):
        return OwedRun(id_, journal, mark)
    return OwedRun(id_, journal[: int(found[3])], mark, int(found[1]), found[2], found[4])
