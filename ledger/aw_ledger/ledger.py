"""The ledger. Journals, turns and results are bytes to it.

A session has one lease, at most one open run, and a queue with one entry for each dispatch. The rules are in `lua/`.
Every call is safe to repeat, changes none of its arguments, and raises LedgerUnavailable if its outcome is unknown.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

from aw_ledger.backlog import Backlog
from aw_ledger.errors import LedgerDamaged
from aw_ledger.health import Health
from aw_ledger.letters import Letters
from aw_ledger.limits import Lifetimes
from aw_ledger.notes import Notebook
from aw_ledger.notices import Notices
from aw_ledger.packing import compress, expand, pack
from aw_ledger.records import (
    Aside,
    Begun,
    Cancelled,
    CancelRequested,
    Claim,
    CommitOptions,
    Committed,
    Entries,
    Erased,
    Held,
    Hint,
    Hold,
    Mode,
    Notice,
    Rank,
    Refusal,
    Result,
    Run,
    SetAside,
    Signals,
    Status,
    Stored,
    StreamView,
    Ticket,
    Wait,
)
from aw_ledger.run_lists import RunLists
from aw_ledger.scripts import Fields, Scripts, fields_of, text_of
from aw_ledger.timers import Timers
from aw_ledger.transport.access import RedisAccess
from aw_ledger.unrecorded import Unrecorded
from aw_ledger.usage import UsageBook
from aw_ledger.users import Users

_HISTORY_GUESS = 2**18


class Ledger:
    """With no `access` it is in this process's memory. Replicas with the same `queue` share a backlog and timers.

    While `recording`, each commit is kept until the record has it.
    """

    def __init__(
        self,
        access: RedisAccess | None,
        lifetimes: Lifetimes,
        prefix: str = "aw",
        queue: str = "",
        *,
        recording: bool = False,
    ) -> None:
        self.durable, self.lifetimes, self._recording = access is not None, lifetimes, recording
        self._scripts = scripts = Scripts(access, lifetimes, prefix)
        self._run, self._key, self._traffic = scripts.run, scripts.key, scripts.traffic
        self._queue = queue
        self.backlog, self.timers = Backlog(scripts, queue), Timers(scripts, queue)
        self.notices, self.letters, self.notebook = Notices(scripts), Letters(scripts), Notebook(scripts)
        self.usage, self.lists = UsageBook(scripts, self.durable), RunLists(scripts, lifetimes, self.durable)
        self.health, self.unrecorded, self.users = (
            Health(scripts, access),
            Unrecorded(scripts),
            Users(scripts),
        )

    @property
    def replicates(self) -> bool:
        """Whether results that aren't plain wait for Redis's replicas."""
        return self._scripts.replicates

    def timers_of(self, name: str) -> Timers:
        """A set of timers apart from the runs'."""
        return Timers(self._scripts, f"{self._queue}.{name}")

    async def aclose(self) -> None:
        await self._scripts.link.aclose()

    def _keys(self, session: str, *kinds: str, **named: str) -> dict[str, str]:
        """The session's own key, those of its keys that it has one of, and those that need a name."""
        keys = {"session": self._key(session)} | {kind: self._key(session, kind) for kind in kinds}
        return keys | {kind: self._key(session, kind, name) for kind, name in named.items()}

    # The lease

    async def begin(
        self,
        ticket: Ticket,
        mode: Mode,
        stream: StreamView,
        *,
        turns: int = 1,
        waiting_since: int | None = None,
        recalled: bool = False,
    ) -> Begun:
        """Return the stored result, or join the queue and, at its head, take the lease with the last `turns` turns.

        A lease that has lapsed goes at once to a redelivery, and to anyone else a lease after that was noticed.
        A message that has just been `recalled` is stale if it is no longer set aside.
        """
        keys = self._keys(ticket.session, "history", result=ticket.dispatch)
        begin = partial(
            self._run,
            "begin",
            keys,
            **_identity(ticket),
            run_id=ticket.run_id,
            scope=ticket.scope,
            route_key=ticket.route_key,
            role=ticket.role,
            user=ticket.user,
            origin=ticket.origin or None,
            mode="aside" if isinstance(mode, Aside) else mode,
            aside=_aside(mode) if isinstance(mode, Aside) else None,
            turns=turns,
            waiting_since=waiting_since,
            ack_wait_ms=int(stream.ack_wait * 1000),
            behind_ms=int(stream.behind * 1000),
            redis_healthy_ms=self._scripts.healthy_ms(keys["session"]),
        )
        # A redelivery may have a run. If a failover lost that it is set aside, the run would be closed as an orphan.
        replicate = ticket.delivery > 1 and isinstance(mode, Aside)
        answer = await begin(traffic=self._traffic(replicate=replicate), recalled=recalled)
        if self.replicates and answer["kind"] == b"stored" and "plain" not in answer:
            answer = await begin(traffic="replicated")
        return _begun(ticket.session, answer)

    async def renew(self, ticket: Ticket, *, saw_cancel: bool = False) -> Signals:
        keys = self._keys(ticket.session)
        return _signals(await self._run("renew", keys, "leases", token=ticket.token, saw_cancel=saw_cancel))

    async def release(self, ticket: Ticket, *, keep_place: bool, sure: bool = False) -> None:
        """Give up the lease, leaving the run as it is. That doesn't count as a crash.

        With `sure`, this returns only if the lease was from the true master, and so was all that was read under it.
        """
        keys, traffic = self._keys(ticket.session), self._traffic(replicate=sure)
        await self._run("release", keys, traffic, **_identity(ticket), keep_place=keep_place)

    async def leave(self, ticket: Ticket, result: Result) -> bool:
        """Leave the queue with a result. Does nothing, and returns False, if the dispatch has one or is at work."""
        keys = self._keys(ticket.session, "records", result=result.dispatch)
        traffic = self._traffic(len(result.body), replicate=not result.plain)
        return "left" in await self._run("leave", keys, traffic, token=ticket.token, **_result(result))

    async def next_aside(self, session: str, gone: str | None = None) -> Hint | None:
        """The first request that is set aside, if nothing is ahead of it. The one at position `gone` is dropped."""
        found = (await self._run("next_aside", self._keys(session), gone=gone)).get("hint")
        return _hint(session, found) if found else None

    async def pass_on(self, session: str, position: str) -> float:
        """Note that the message is left for another replica. Returns the seconds since it first was."""
        answer = await self._run("pass_on", {"passed": self._key(session, "passed", position)})
        return int(answer["microseconds"]) / 1e6

    # Writing under the lease. These raise LeaseLost or JournalGap.

    async def flush(self, ticket: Ticket, entries: Entries) -> Signals:
        keys = self._keys(ticket.session, "records", journal=entries.run.id)
        traffic = self._traffic(len(entries.data), replicate=entries.replicate)
        return _signals(await self._run("flush", keys, traffic, **_identity(ticket), **_entries(entries)))

    async def commit(
        self, ticket: Ticket, entries: Entries, result: Result | None, turn: bytes, options: CommitOptions
    ) -> Committed:
        """Store it all, close the run unless it has a park, and release the lease.

        A requester that waits for a run which this closes is owed the result's body, or else the options' outcome.
        """
        route, notice, dispatch = options.route, options.notice, result.dispatch if result else ""
        stored = _entries(entries) | (_result(result) if result else {})
        stored["turn"] = compress(turn) or None
        size = sum(len(value) for value in stored.values() if isinstance(value, bytes))
        answer = await self._run(
            "commit",
            self._keys(ticket.session, "history", "records", journal=entries.run.id, result=dispatch),
            self._traffic(size, replicate=entries.replicate),
            token=ticket.token,
            **stored,
            park_ms=int(options.park_seconds * 1000),
            hold=options.hold,
            route_key=route and route.key,
            route=(route and route.data) or None,
            notice_id=notice and notice.id,
            notice=notice and notice.data,
            outcome=options.outcome,
            recording=self._recording,
            lasting=options.lasting,
        )
        return Committed(**{name: name in answer for name in Committed.__slots__})

    async def seed(self, ticket: Ticket, turns: Sequence[bytes]) -> None:
        """Begin the session's history, unless it has one."""
        values = {f"turn{number}": compress(turn) for number, turn in enumerate(turns, 1)}
        keys, traffic = self._keys(ticket.session, "history"), self._traffic(sum(map(len, values.values())))
        await self._run("seed", keys, traffic, 0, **_identity(ticket), turns=len(turns), **values)

    async def attach(self, ticket: Ticket, digest: str, data: bytes) -> None:
        """Keep an attachment's bytes for the session, unless the ticket's request has been forgotten.

        This waits for replication, since the run may go on under a new master, and would then lack its file.
        """
        keys = self._keys(ticket.session, "records", attachment=digest)
        await self._run(
            "attach", keys, self._traffic(len(data), replicate=True), position=ticket.position, data=data
        )

    # Cancel and forget

    async def first_copy(self, ticket: Ticket) -> str | None:
        """The position of whichever copy of the dispatch asked this first. None once it has a final result."""
        keys = {"result": self._key(ticket.session, "result", ticket.dispatch)}
        return (
            text_of((await self._run("first_copy", keys, position=ticket.position)).get("position")) or None
        )

    async def cancel(
        self, ticket: Ticket, *, only: str | None = None, unqueued: Ticket | None = None, why: str = ""
    ) -> Cancelled:
        """Ask the run to cancel, if it has the id `only` or, with none given, was requested before the ticket.

        From then on the ticket's dispatch means that run, and is told when it has ended. With no such run, the
        first waiting request is cancelled. That may be `unqueued`, which has perhaps yet to reach the ledger.
        """
        answer = await self._run(
            "cancel",
            self._keys(ticket.session, "records", result=ticket.dispatch),
            self._traffic(replicate=True),
            position=ticket.position,
            only=only,
            unqueued=unqueued and _identity(unqueued),
            why=why,
        )
        if answer["kind"] != b"requested":
            return "ended" if answer["kind"] == b"ended" else "nothing"
        run, first_park = _read_run(answer["run"]), text_of(answer["first_park"])
        return CancelRequested(run, "leased" in answer, "holder_knows" in answer, first_park)

    async def seize(self, ticket: Ticket, run_id: str, *, patient: bool) -> Claim | None:
        """Take the lease of a run that nobody is running, to close it. If `patient`, no sooner than `begin` would."""
        keys = self._keys(ticket.session)
        healthy = self._scripts.healthy_ms(keys["session"])
        answer = await self._run(
            "seize", keys, token=ticket.token, run_id=run_id, patient=patient, redis_healthy_ms=healthy
        )
        return Claim(_read_run(answer["run"]), 0, []) if answer else None

    async def erase(self, ticket: Ticket, tombstone: bytes, notice: Notice | None = None) -> Erased:
        """Erase all that the session has stored, and refuse all that was requested before the ticket.

        The tombstone stands in for each result. A `notice` is for the run that this closes, and has the id
        "RUN PROGRESS". If the run has moved on from there, nothing is done. Nor is it if the ticket has a user,
        and the session has another.
        """
        erase = partial(
            self._run,
            "erase",
            self._keys(ticket.session, "history", "records"),
            self._traffic(replicate=True),
            **_identity(ticket),
            user=ticket.user,
            tombstone=tombstone,
            notice_id=notice and notice.id,
            notice=(notice and notice.data) or None,
        )
        if (answer := await erase())["kind"] == b"scan":
            names = await self._scripts.scan(self._key(ticket.session), self._key(ticket.session, "*", "*"))
            answer = await erase(scanned=[name for name in names if "}:passed:" not in name])
        return cast(Erased, text_of(answer["kind"]))

    def stale_seconds(self) -> float:
        """For how long others may still read what was just erased, from a master that has been replaced."""
        return self._scripts.link.stale_seconds()

    # Reading

    async def status(self, session: str, *, sure: bool = False) -> Status:
        """With `sure`, neither this nor a later read is from a master that had been replaced before the call."""
        answer = await self._run("status", self._keys(session), self._traffic(replicate=sure))
        run = _read_run(answer["run"]) if "run" in answer else None
        return Status(run, "leased" in answer, text_of(answer["forgotten"]), text_of(answer.get("scope")))

    async def result(self, session: str, dispatch: str) -> Stored | None:
        """The dispatch's result, if that is final."""
        key = self._key(session, "result", dispatch)
        body, position, final = await self._scripts.command("HMGET", key, "body", "position", "final")
        return Stored(expand(body), text_of(position)) if final == b"1" else None

    async def journal(self, session: str, run_id: str) -> bytes:
        command, key = self._scripts.command, self._key(session, "journal", run_id)
        stored = await command("GET", key, reply_bytes=await command("STRLEN", key))
        return await self._scripts.unpack(session, stored or b"")

    async def run_ids(self, session: str) -> set[str]:
        """The session's runs that have ended or parked."""
        return {*await self._scripts.records(session, "journal")}

    async def history(self, session: str, turns: int, size: int = 0) -> list[bytes]:
        """`size` is what the claim said of the turns."""
        key, guess = self._key(session, "history"), size or _HISTORY_GUESS
        return [*map(expand, await self._scripts.command("LRANGE", key, -turns, -1, reply_bytes=guess))]

    async def history_page(self, session: str, before: int, count: int) -> tuple[int, list[bytes]]:
        """The last turns whose numbers are below `before`, and the number of the first. A session's first is 1."""
        keys = self._keys(session, "history")
        answer = await self._run("history_page", keys, "large", _HISTORY_GUESS, before=before, count=count)
        return answer["first"], [*map(expand, answer["turns"])]

    async def attachment(self, session: str, digest: str, size: int) -> bytes | None:
        """An attachment is kept for a session's lifetime after it was last read."""
        keys = self._keys(session, "records", attachment=digest)
        return (await self._run("attachment", keys, self._traffic(size), size)).get("data")

    async def all_set_aside(self) -> list[tuple[str, str]]:
        """The position and reference of each request that is set aside. It takes a scan, so it is for memory only."""
        names = await self._scripts.scan("", self._key("*", "aside"))
        members = [member for name in names for member in await self._scripts.command("ZRANGE", name, 0, -1)]
        return sorted((words[0], words[-1]) for words in map(str.split, map(text_of, members)))

    async def bind(
        self, name: str, value: str, seconds: float, *, anew: bool = False, sure: bool = False
    ) -> str:
        """Return the name's value. A name that has none, or has this one, or is bound `anew`, gets it for `seconds`."""
        keys, traffic = {"name": self._key(name)}, self._traffic(replicate=sure)
        answer = await self._run(
            "bind", keys, traffic, value=value, anew=anew, milliseconds=int(seconds * 1000)
        )
        return text_of(answer["value"])


def _identity(ticket: Ticket) -> dict[str, Any]:
    return {name: getattr(ticket, name) for name in ("dispatch", "position", "delivery", "token")}


def _aside(aside: Aside) -> dict[str, Any]:
    delay_ms, latest_ms = (int(min(seconds, 10**8) * 1000) for seconds in (aside.seconds, aside.latest))
    return {"reference": aside.reference, "kind": aside.kind, "delay_ms": delay_ms, "latest_ms": latest_ms}


def _entries(entries: Entries) -> dict[str, Any]:
    run = {name: getattr(entries.run, name) for name in ("id", "position", "park", "progress")}
    about = {
        "run": run | {"origin": entries.run.origin} if entries.run.origin else run,
        "offset": entries.offset,
        "length": entries.offset + len(entries.data),
        "side": entries.side,
    }
    if entries.shared is None:
        return about | {"events": entries.data}
    journal, parts = pack(entries.data, entries.shared)
    return about | {"events": journal, "parts": [*parts], **parts}


def _result(result: Result) -> dict[str, Any]:
    about = {name: getattr(result, name) for name in Result.__slots__ if name != "body"}
    return {"result": about, "body": compress(result.body)}


def _begun(session: str, answer: Fields) -> Begun:
    match kind := text_of(answer["kind"]):
        case "claim":
            history = answer["history"]
            return Claim(
                _read_run(answer["run"]),
                answer["crashes"],
                _turns_in_claim(history) if isinstance(history, list) else history,
                interrupted="interrupted" in answer,
                in_step="in_step" in answer,
                earlier_run=text_of(answer.get("earlier_run")),
                users_due=tuple(map(text_of, answer["users_due"])),
            )
        case "stored":
            position, hold, route_key, origin = (
                text_of(answer.get(name)) for name in ("position", "hold", "route_key", "origin")
            )
            at = int(answer.get("at", 0)) / 1e6
            return Stored(expand(answer["body"]), position, cast(Hold, hold), at, route_key, origin)
        case "wait":
            flags = {name: name in answer for name in ("ready", "joined", "behind_aside", "recovers")}
            interrupted = text_of(answer.get("interrupted"))
            return Wait(ahead=answer["ahead"], since=answer["since"], interrupted=interrupted, **flags)
        case "aside":
            return SetAside([_hint(session, hint) for hint in answer["hints"]])
        case "held":
            return Held(answer["microseconds"] / 1e6)
    return cast(Refusal, kind)


def _turns_in_claim(stored: list[bytes]) -> list[bytes] | int:
    """A damaged turn is left for `history` to report, since the claim has to reach its holder."""
    try:
        return [*map(expand, stored)]
    except LedgerDamaged:
        return 0


def _read_run(flat: list[Any]) -> Run:
    run = fields_of(flat)
    id_, dispatch, position, park = (
        text_of(run.get(name)) for name in ("id", "dispatch", "position", "park")
    )
    return Run(
        id_, dispatch, position, park, run["progress"], _signals(run).cancel, text_of(run.get("origin"))
    )


def _signals(answer: Fields) -> Signals:
    return Signals(text_of(answer["cancel"][1:]) if "cancel" in answer else None, "interrupted" in answer)


def _hint(session: str, flat: list[Any]) -> Hint:
    hint = fields_of(flat)
    position, reference = text_of(hint["position"]), text_of(hint["reference"])
    return Hint(session, position, reference, hint["due"], Rank(hint["rank"]), hint.get("delay_ms", 0) / 1000)
