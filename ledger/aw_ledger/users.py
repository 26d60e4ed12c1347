"""Which sessions a user has, and which users a session has. A user is a digest. See `lua/lib/users.lua`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from aw_ledger.limits import DAY, FORMAT
from aw_ledger.packing import compress, expand
from aw_ledger.records import Notice, Ticket
from aw_ledger.scripts import Scripts, fields_of, text_of


def owner_of(user: str) -> str:
    """The name under which a user's facts and sessions are kept. No session has such a name."""
    return f"user.{user}"


class Reserved(NamedTuple):
    last_lease: str
    """Empty while a turn is at work. The session's journals and history never change unless this does."""
    stopping: str
    """The user's run that has been asked to stop."""


class Listed(NamedTuple):
    forgotten: str
    """The position of the user's last forget."""
    added: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class TurnErasure:
    """The changes that take one user's turns out of a session."""

    runs: Collection[str]
    first_kept: str | None
    """The position of the user's first request since the forget, if they have made one."""
    attachments: Collection[str]
    history: Sequence[bytes]
    """All the turns that stay."""
    journals: Mapping[str, bytes]
    """What is to replace the journals of other users' runs."""
    results: Mapping[str, bytes | None]
    """What is to replace each dispatch's result. None stands for the tombstone."""


class Users:
    def __init__(self, scripts: Scripts) -> None:
        self._scripts, self._key = scripts, scripts.key

    async def list_session(
        self, user: str, session: str, park_seconds: float = 0, *, sure: bool = True
    ) -> Listed:
        """Add the session to the user's list.

        A forget reads the list after it has stored its position, so it either finds the session or is found here.
        In a cluster, the list's shard may fail over while the session's doesn't. So `sure` waits for replication.
        """
        keys = {"owner": self._key(owner_of(user)), "sessions": self._key(owner_of(user), "sessions")}
        traffic = self._scripts.traffic(replicate=sure and self._scripts.has_shards)
        answer = await self._scripts.run(
            "list_session", keys, traffic, session=session, park_ms=int(park_seconds * 1000)
        )
        return Listed(text_of(answer.get("forgotten")), "added" in answer)

    async def note(self, session: str, users: Sequence[str], position: str) -> None:
        """Note that these users have just had the session listed. A new user's first request is at `position`."""
        await self._scripts.run("note_users", {"session": self._key(session)}, users=users, position=position)

    async def sessions_of(self, user: str) -> list[str]:
        """Some of these may have expired, or have been erased."""
        return [
            *map(text_of, await self._scripts.command("ZRANGE", self._key(owner_of(user), "sessions"), 0, -1))
        ]

    async def of_session(self, session: str) -> dict[str, str]:
        """The position of each user's first request."""
        users = fields_of(await self._scripts.command("HGETALL", self._key(session, "users")))
        return {user: text_of(stored).partition(" ")[0] for user, stored in users.items()}

    async def has_had_no_user(self, session: str) -> bool:
        """Whether the session has had a message that named no user."""
        return bool(await self._scripts.command("HGET", self._key(session), "anonymous"))

    # Customers, who call the console with a token of their own

    async def claim(self, session: str, user: str, position: str, *, is_known: bool) -> bool:
        """Note the user, if all of the session's messages are theirs. `is_known` says that the record shows so."""
        keys = {"session": self._key(session)}
        return "claimed" in await self._scripts.run(
            "claim_session", keys, user=user, position=position, is_known=is_known
        )

    async def admit(self, user: str, request: str, per_minute: int) -> bool:
        """Count a request, which has an id of its own, unless it would be more than `per_minute` in a minute."""
        keys = {"requests": self._key(owner_of(user), "requests")}
        return "refused" not in await self._scripts.run("count_request", keys, id=request, most=per_minute)

    # Sessions that a release before ledger format 3 left, which have no list of users

    async def all_are_listed(self) -> bool:
        return bool(await self._scripts.command("EXISTS", self._key("users.", "listed")))

    async def mark_all_listed(self, *, for_good: bool) -> None:
        seconds = 400 * DAY if for_good else 3600
        await self._scripts.command("SET", self._key("users.", "listed"), 1, "PX", seconds * 1000)

    async def is_from_earlier_release(self, session: str) -> bool:
        stored = await self._scripts.command("HGET", self._key(session), "format")
        return bool(stored) and stored < b"%d" % FORMAT

    # Erasing one user from a session that others share

    async def reserve(self, ticket: Ticket) -> Reserved:
        """Give the session to no further turn for a while, and cancel any earlier turn of the ticket's user."""
        session = self._key(ticket.session)
        about = {
            "user": ticket.user,
            "position": ticket.position,
            "redis_healthy_ms": self._scripts.healthy_ms(session),
        }
        answer = await self._scripts.run(
            "reserve", {"session": session}, self._scripts.traffic(replicate=True), 0, **about
        )
        return Reserved(text_of(answer.get("last_lease")), text_of(answer.get("stopping")))

    async def results(self, session: str) -> dict[str, bytes]:
        """The body of each dispatch's result."""
        bodies = {
            dispatch: await self._scripts.command("HGET", self._key(session, "result", dispatch), "body")
            for dispatch in await self._scripts.records(session, "result")
        }
        return {dispatch: expand(body) for dispatch, body in bodies.items() if body}

    async def erase_turns(
        self, ticket: Ticket, last_lease: str, erasure: TurnErasure, tombstone: bytes, notice: Notice | None
    ) -> bool:
        """Erase the turns of the ticket's user. `notice` is for the open run, should that be one of them.

        Does nothing, and returns False, if the session has been leased since `last_lease`.
        """
        session = self._key(ticket.session)
        values = {f"turn{number}": compress(turn) for number, turn in enumerate(erasure.history, 1)}
        values |= {f"journal {run_id}": journal for run_id, journal in erasure.journals.items()}
        values |= {f"result {dispatch}": compress(body) for dispatch, body in erasure.results.items() if body}
        return "erased" in await self._scripts.run(
            "erase_turns",
            {"session": session, "records": self._key(ticket.session, "records")},
            self._scripts.traffic(sum(map(len, values.values())), replicate=True),
            0,
            user=ticket.user,
            position=ticket.position,
            token=ticket.token,
            last_lease=last_lease,
            first_kept=erasure.first_kept,
            tombstone=tombstone,
            notice_id=notice and notice.id,
            notice=(notice and notice.data) or None,
            runs=sorted(erasure.runs),
            attachments=sorted(erasure.attachments),
            turns=len(erasure.history),
            journals=[*erasure.journals],
            results=[*erasure.results],
            **values,
        )
