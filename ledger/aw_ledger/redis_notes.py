"""Notes and facts in Redis."""

from collections.abc import Awaitable, Callable
from typing import Any

from aw_ledger.errors import LeaseLost
from aw_ledger.records import Ticket
from aw_ledger.scripts import Scripts
from aw_ledger.transport.node import Traffic

_FACTS_GUESS = 2**16


class RedisNotebook:
    def __init__(self, scripts: Scripts, key_of: Callable[[str], str]) -> None:
        self._scripts, self._key_of = scripts, key_of

    @property
    def _safe(self) -> Traffic:
        return self._scripts.traffic(0, replicate=True)

    async def remember(self, ticket: Ticket, position: str, key: str, value: str) -> bool:
        keys = (own := self._key_of(ticket.session), f"{own}:notes")
        kept = await self._scripts.run("note", keys, ticket.token, position, key, value, traffic=self._safe)
        if kept == b"lost":
            raise LeaseLost
        return bool(kept)

    async def recall(self, session: str, key: str) -> str | None:
        value: bytes | None = await self._scripts.command("HGET", f"{self._key_of(session)}:notes", key)
        return None if value is None else value.decode()

    async def change_facts(self, owner: str, position: str, drop: list[str], save: str | None) -> None:
        await self._facts(owner, self._safe, "change", position, save or "", *drop)

    async def facts(self, owner: str) -> dict[str, str]:
        return {fact.decode(): saved.decode() for fact, saved in await self._facts(owner, "large", "read")}

    async def erase_facts(self, owner: str, position: str) -> bool:
        return bool(await self._facts(owner, self._safe, "erase", position))

    def _facts(self, owner: str, traffic: Traffic, *args: str) -> Awaitable[Any]:
        keys = (own := self._key_of(owner), f"{own}:facts")
        return self._scripts.run("facts", keys, *args, traffic=traffic, reply_bytes=_FACTS_GUESS)
