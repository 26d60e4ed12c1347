"""Notes and facts in one process's memory."""

from collections.abc import Callable

from aw_ledger.errors import LeaseLost
from aw_ledger.memory_records import Forget, Session
from aw_ledger.memory_store import BoundedStore
from aw_ledger.notes import FACTS_SECONDS, FORGET_SECONDS, MAX_FACTS, MAX_NOTES
from aw_ledger.records import Ticket


class MemoryNotebook:
    """`facts` has each owner's, oldest first, with the positions at which they were saved."""

    def __init__(
        self,
        session: Callable[[str], Session],
        facts: BoundedStore[dict[str, str]],
        forgets: BoundedStore[Forget],
    ) -> None:
        self._session, self._facts, self._forgets = session, facts, forgets

    async def remember(self, ticket: Ticket, position: str, key: str, value: str) -> bool:
        session = self._session(ticket.session)
        if session.holder.token != ticket.token or not session.expires:
            raise LeaseLost
        if position < session.forget.position:
            return True
        if has_room := key in session.notes or len(session.notes) < MAX_NOTES:
            session.size += len(value) - len(session.notes.get(key, ""))
            session.notes[key] = value
        return has_room

    async def recall(self, session: str, key: str) -> str | None:
        return self._session(session).notes.get(key)

    async def change_facts(self, owner: str, position: str, drop: list[str], save: str | None) -> None:
        facts = self._facts.get(owner) or {}
        if position >= (self._forgets.get(owner) or self._session(owner).forget).position:
            if save:
                facts[save] = max(position, facts.pop(save, ""))
            facts = {fact: saved for fact, saved in facts.items() if fact == save or fact not in drop}
            if len(facts) > MAX_FACTS:
                del facts[next(iter(facts))]
        self._keep(owner, facts)

    async def facts(self, owner: str) -> dict[str, str]:
        self._keep(owner, facts := self._facts.get(owner) or {})
        return dict(reversed(facts.items()))

    async def erase_facts(self, owner: str, position: str) -> bool:
        facts, last = self._facts.get(owner) or {}, self._forgets.get(owner) or Forget()
        self._keep(owner, kept := {fact: saved for fact, saved in facts.items() if saved >= position})
        erased = len(kept) < len(facts) or (last.position == position and last.erased)
        self._forgets.put(
            owner,
            last if last.position > position else Forget(position, erased=erased),
            0,
            FORGET_SECONDS,
        )
        return erased

    def _keep(self, owner: str, facts: dict[str, str]) -> None:
        if facts:
            self._facts.put(owner, facts, sum(map(len, facts)), FACTS_SECONDS)
        else:
            self._facts.pop(owner)
