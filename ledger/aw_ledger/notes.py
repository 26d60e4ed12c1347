"""What an agent remembers: a session's notes, and an owner's facts. An owner is a session, or `user.DIGEST`."""

from typing import NamedTuple

from aw_ledger.records import Ticket
from aw_ledger.scripts import Scripts, fields_of, text_of

_FACTS_GUESS = 2**16


class Facts(NamedTuple):
    saved: dict[str, str]
    """Each fact with the position at which it was saved, newest first."""
    changed_at: int | None
    """In microseconds by the ledger's clock. None until they are in step, which is to include the record's."""


class Notebook:
    """`position` is that of the request on whose behalf a call writes. Nothing is kept for a forgotten request."""

    def __init__(self, scripts: Scripts) -> None:
        self._scripts, self._key = scripts, scripts.key

    async def remember(self, ticket: Ticket, position: str, key: str, value: str) -> bool:
        """Save a note under the ticket's lease. False if there is no room for another key."""
        keys = {"session": self._key(ticket.session), "notes": self._key(ticket.session, "notes")}
        traffic = self._scripts.traffic(replicate=True)
        note = {"key": key.encode(), "value": value.encode()}
        return not await self._scripts.run(
            "remember", keys, traffic, 0, token=ticket.token, position=position, **note
        )

    async def notes(self, session: str) -> dict[str, str]:
        stored = await self._scripts.command("HGETALL", self._key(session, "notes"))
        return {key: text_of(value) for key, value in fields_of(stored).items()}

    async def recall(self, session: str, key: str) -> str | None:
        value: bytes | None = await self._scripts.command("HGET", self._key(session, "notes"), key)
        return None if value is None else value.decode()

    async def change_facts(self, owner: str, position: str, drop: list[str], save: str | None) -> None:
        """A fact that is there already becomes the newest. Past MAX_FACTS, the oldest is dropped."""
        keys, traffic = self._keys(owner), self._scripts.traffic(replicate=True)
        await self._scripts.run(
            "change_facts", keys, traffic, position=position, drop=drop, save=save or None
        )

    async def facts(self, owner: str) -> Facts:
        """Reading an owner's facts renews their lifetime."""
        answer = await self._scripts.run("read_facts", self._keys(owner), "large", _FACTS_GUESS)
        saved = {fact.decode(): position.decode() for fact, position in answer["facts"]}
        return Facts(saved, answer.get("changed_at"))

    async def load_facts(self, owner: str, saved: dict[str, str], changed_at: int) -> None:
        """Add the record's facts, unless the owner's are in step already."""
        facts = [{"text": text, "position": position} for text, position in saved.items()]
        await self._scripts.run("load_facts", self._keys(owner), "large", facts=facts, changed_at=changed_at)

    async def owners(self) -> list[str]:
        """Every owner that has facts. This scans each master."""
        return await self._scripts.owners(self._key("*", "facts"))

    async def forgotten_users(self) -> dict[str, str]:
        """The position of each user's last forget, by owner. This scans each master."""
        owners = await self._scripts.owners(self._key("user.*"))
        return {
            each: text_of(await self._scripts.command("HGET", self._key(each), "forgotten"))
            for each in owners
        }

    async def drop_facts(self, owner: str) -> None:
        await self._scripts.command("DEL", self._key(owner, "facts"))

    async def erase_facts(self, owner: str, position: str) -> int:
        """Erase a user's facts from before that position, and refuse their earlier requests. Returns the count."""
        traffic = self._scripts.traffic(replicate=True)
        return int(
            (await self._scripts.run("erase_facts", self._keys(owner), traffic, position=position))["erased"]
        )

    def _keys(self, owner: str) -> dict[str, str]:
        return {"owner": self._key(owner), "facts": self._key(owner, "facts")}
