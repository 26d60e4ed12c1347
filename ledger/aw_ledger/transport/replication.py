"""Waits until a master's replicas have what was just written, so that a failover can't lose it."""

import time
from collections.abc import Awaitable, Callable

import structlog

from aw_ledger.errors import LedgerUnavailable
from aw_ledger.transport.connection import Command, Connection
from aw_ledger.transport.errors import CommandRefused, explained

log = structlog.get_logger()
WAIT_MS = 250
SETTLE_SECONDS = 10
NO_WAIT = (
    "Redis refuses WAIT, so a failover may lose a request's record, and its writes may be repeated:"
    " allow WAIT, or set AW_SERVE_REDIS_MIN_REPLICAS=0 to accept that"
)

# WAIT covers only what its own connection wrote, and a repeated call writes nothing. Deleting first is
# what lets a script write when Redis is full.
_MARK = "redis.call('DEL', KEYS[1]) redis.call('SET', KEYS[1], 1) redis.call('DEL', KEYS[1])"

StillMaster = Callable[[str], Awaitable[bool | None]]
"""Whether the sentinels, or the other nodes, still hold the server to be a key's master. None if they are silent."""


class Replication:
    """`needed` is None for one replica if there is one. `still_master` is None where there is nobody to ask.

    `vouched` says whether the sentinels have just now named it. It is for a master that, unlike a cluster's,
    goes on taking writes for as long as nobody tells it that it has been replaced, even after a restart.
    """

    def __init__(
        self, needed: int | None, still_master: StillMaster | None, vouched: Callable[[], bool] | None = None
    ) -> None:
        self._needed, self._still_master, self._vouched = needed, still_master, vouched
        self._expected = 1
        self._lowered_until = 0.0

    async def confirm(self, connection: Connection, command: Command) -> None:
        """Raise unless the batch that ended with this command is safe from a failover.

        A failover begins with a replica's leaving. So if the master has fewer than before, others are asked whether
        it is still the master.
        """
        key = str(command[3 if command[0] == "EVALSHA" else 1])
        mark = f"{key}:mark{{{key}}}"  # In the key's slot, whether or not that has a hash tag
        wanted = max(self._needed or 0, self._expected if self._still_master or self._needed is None else 0)
        marked, have, info = await connection.ask(
            ("EVAL", _MARK, 1, mark), ("WAIT", wanted, WAIT_MS), ("INFO", "replication")
        )
        if isinstance(have, Exception) and isinstance(explained(have), CommandRefused):
            raise LedgerUnavailable(NO_WAIT, partial=True)
        for reply in (marked, have):
            if isinstance(reply, Exception):
                raise reply
        attached, has_had_one = have, True
        if isinstance(info, bytes):  # An ACL may deny INFO.
            attached, has_had_one = info.count(b"state=online"), b"repl_backlog_active:1" in info

        needed = min(1, attached) if self._needed is None else self._needed
        if needed > wanted:  # A replica has joined a master that was alone.
            self._expected = needed
            return await self.confirm(connection, command)
        if have < needed:
            raise LedgerUnavailable(
                f"it is short of replicas: {have} of {needed} have its writes", partial=True
            )
        if self._still_master and have < wanted:
            verdict = await self._still_master(key) if has_had_one or self._vouched else True
            if verdict is False or (verdict is None and not have):
                raise LedgerUnavailable("it has lost a replica, and may no longer be the master")
            if has_had_one and not have:
                log.warning("the Redis master has no replica, so a failover would lose what is written now")
            self._expected, self._lowered_until = have, time.monotonic() + SETTLE_SECONDS * bool(have)
        elif self._vouched and not have and not self._vouched():
            raise LedgerUnavailable("it has no replica, and no sentinel says that it is still the master")
        elif time.monotonic() > self._lowered_until:
            self._expected = max(attached, have)
        return None
