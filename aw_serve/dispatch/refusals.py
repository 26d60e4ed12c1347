"""Gives the record the messages that were refused before any run, each as a run that stopped at once."""

import time
from contextlib import suppress
from dataclasses import replace

from aw_ledger.errors import LaterFormat
from aw_ledger.records import Ticket
from aw_runtime.core.codec import encode_event
from aw_serve.dispatch.redaction import redacting_agents
from aw_serve.dispatch.rules.identity import Dispatch
from aw_serve.dispatch.rules.refusals import Words, events_of_refusal, is_refusal, withheld, words_in
from aw_serve.dispatch.rules.settle import Settled
from aw_serve.packs.catalog import Catalog
from aw_serve.packs.pack import PackUnavailable
from aw_serve.sessions.store import SessionStore


class RefusalKeeper:
    def __init__(self, store: SessionStore, catalog: Catalog) -> None:
        self._store, self._ledger, self._catalog = store, store.ledger, catalog

    async def keep(self, dispatch: Dispatch, settled: Settled) -> None:
        """One attempt is made, so that a refusal never waits for Redis."""
        if is_refusal(dispatch, settled):
            ticket = dispatch.ticket("")
            ticket = replace(ticket, run_id=f"{ticket.run_id}r", position=dispatch.origin)
            words = await self._redacted(dispatch, words_in(dispatch, settled))
            events = events_of_refusal(dispatch, ticket.run_id, settled, words, time.time())
            with suppress(LaterFormat):
                await self._store.retry.try_once(self._add(ticket, b"".join(map(encode_event, events))))

    async def _redacted(self, dispatch: Dispatch, words: Words) -> Words:
        """No pack's code is run for a request that was refused, since that may be the reason for it."""
        sent_id = words.user_id
        try:
            for pack, listing in redacting_agents(self._catalog.current, dispatch.request):
                words = Words(*await (await pack.redactor(listing, run_code=False)).redact([*words]))
        except PackUnavailable:
            return withheld(words)
        return words if words.user_id == sent_id else words._replace(user_id=dispatch.user)

    async def _add(self, ticket: Ticket, journal: bytes) -> None:
        listed = ticket.user and await self._ledger.users.list_session(ticket.user, ticket.session)
        if not listed or ticket.position >= listed.forgotten:
            await self._ledger.unrecorded.add_refusal(ticket, journal)
            await self._ledger.unrecorded.add([ticket.session])
