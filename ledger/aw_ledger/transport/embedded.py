"""The link to the Redis that is embedded in this process."""

import math
import time
from collections.abc import Mapping
from typing import Any

from aw_ledger.embedded.eviction import Evictor
from aw_ledger.embedded.interpreter import Interpreter, as_bytes
from aw_ledger.embedded.keyspace import CommandError, Keyspace
from aw_ledger.errors import LedgerDamaged
from aw_ledger.transport.connection import Command
from aw_ledger.transport.node import Traffic

_SWEEP_SECONDS = 60


class EmbeddedLink:
    """`scripts` has each script's source under its digest."""

    def __init__(self, scripts: Mapping[str, str]) -> None:
        self._scripts, self._keyspace = scripts, Keyspace()
        self._interpreter, self._evictor = Interpreter(self._keyspace), Evictor(self._keyspace)
        self._swept_at = time.monotonic()

    async def call(self, key: str, command: Command, traffic: Traffic, reply_bytes: int) -> Any:
        self._keyspace.read_clock()
        if time.monotonic() > self._swept_at + _SWEEP_SECONDS:
            self._swept_at = time.monotonic()
            self._keyspace.drop_expired()
        name, *args = map(as_bytes, command)
        try:
            if name != b"EVALSHA":
                return self._keyspace.execute(name, *args)
            digest, key_count, *rest = args
            keys, values = rest[: int(key_count)], rest[int(key_count) :]
            return self._interpreter.run(self._scripts[digest.decode()], keys, values)
        except CommandError as error:
            raise LedgerDamaged(str(error)) from None
        finally:
            self._evictor.make_room()

    def healthy_for(self, key: str) -> float:
        return math.inf

    def stale_seconds(self) -> float:
        return 0

    async def hash_tags(self) -> list[str]:
        return ["ping"]

    async def aclose(self) -> None:
        """There is no connection to close."""
