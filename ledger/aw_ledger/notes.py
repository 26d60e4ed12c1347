"""What an agent remembers: a session's notes, and an owner's facts. An owner is a session, or `user.DIGEST`."""

from aw_ledger.records import Ticket
from aw_ledger.scripts import Scripts

_FACTS_GUESS = 2**16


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

    async def recall(self, session: str, key: str) -> str | None:
        value: bytes | None = await self._scripts.command("HGET", self._key(session, "notes"), key)
        return None if value is None else value.decode()

    async def change_facts(self, owner: str, position: str, drop: list[str], save: str | None) -> None:
        """A fact that is there already becomes the newest. Past MAX_FACTS, the oldest is dropped."""
        keys, traffic = self._keys(owner), self._scripts.traffic(replicate=True)
        await self._scripts.run(
            "change_facts", keys, traffic, position=position, drop=drop, save=save or None
        )

    async def facts(self, owner: str) -> dict[str, str]:
        """Each fact with the position at which it was saved, newest first. Reading them renews their lifetime."""
        answer = await self._scripts.run("read_facts", self._keys(owner), "large", _FACTS_GUESS)
        return {fact.decode(): position.decode() for fact, position in answer["facts"]}

    async def erase_facts(self, owner: str, position: str) -> bool:
        """Erase a user's facts from before that position. Returns whether there were any."""
        traffic = self._scripts.traffic(replicate=True)
        return "erased" in await self._scripts.run(
            "erase_facts", self._keys(owner), traffic, position=position
        )

    def _keys(self, owner: str) -> dict[str, str]:
        return {"owner": self._key(owner), "facts": self._key(owner, "facts")}
