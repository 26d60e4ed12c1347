"""What an agent remembers: a session's notes, and an owner's facts. An owner is a session, or `user.DIGEST`."""

from typing import Protocol

from aw_ledger.records import Ticket

MAX_NOTES, MAX_FACTS = 100, 500
FACTS_SECONDS = 400 * 86_400
FORGET_SECONDS = 1000 * 86_400
"""How long a user's forget is remembered. Nothing may be saved for a request that is older."""


class Notebook(Protocol):
    """`position` is that of the request on whose behalf it writes. Nothing is kept for one that was forgotten."""

    async def remember(self, ticket: Ticket, position: str, key: str, value: str) -> bool:
        """Under the ticket's lease. False if there is no room for another key. Notes last as the history does."""

    async def recall(self, session: str, key: str) -> str | None: ...

    async def change_facts(self, owner: str, position: str, drop: list[str], save: str | None) -> None:
        """A fact that is there already becomes the newest. Past MAX_FACTS, the oldest is dropped."""

    async def facts(self, owner: str) -> dict[str, str]:
        """With the position at which each was saved, newest first. They are kept for FACTS_SECONDS from now."""

    async def erase_facts(self, owner: str, position: str) -> bool:
        """Those of a user from before that position. Returns whether there were any."""
