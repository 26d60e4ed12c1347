"""Sends a session's notices. A commit stores each, and it is cleared only once it has been sent."""

import asyncio
import time
from functools import partial

import structlog

from aw_bridge.protocol.letters import Letter
from aw_bridge.protocol.outcomes import Reply
from aw_bridge.protocol.requests import Request
from aw_bridge.worker.outbox import Outbox
from aw_digits import loads
from aw_ledger.records import Notice
from aw_ledger.run_lists import Entry
from aw_serve.dispatch.rules.notices import Parts, fit_audit_record, request_for_result
from aw_serve.dispatch.rules.requesters import encode_headers, read_routes
from aw_serve.notifications.queues import Notifications
from aw_serve.sessions.names import digest
from aw_serve.sessions.store import SessionStore
from aw_serve.telemetry.metrics import Metrics

log = structlog.get_logger()


class Notifier:
    def __init__(
        self, store: SessionStore, outbox: Outbox, notifications: Notifications, metrics: Metrics, root: str
    ) -> None:
        self._store, self._notices, self._call = store, store.ledger.notices, store.retry.call
        self._outbox, self._metrics, self._root = outbox, metrics, root
        self._notifications = notifications

    async def send(self, session: str) -> None:
        """Return once each notice has been sent, here or elsewhere. Responses go first, since streams may be slow."""
        token, pause = self._store.new_token(), 0.005
        while True:
            await self._outbox.link.connected()
            claimed_at = time.monotonic()
            notices = await self._call(partial(self._notices.claim, session, token))
            if not all([await self._respond(session, n, claimed_at) for n in notices if n.owed and n.ours]):
                continue
            if others := [notice for notice in notices if notice.ours and not notice.owed]:
                for notice in others:
                    await self._store_in_streams(session, notice)
                await self._clear(session, others)
            if all(notice.ours for notice in notices):
                return
            await asyncio.sleep(pause := min(2 * pause, 0.5))

    async def _respond(self, session: str, owed: Notice, claimed_at: float) -> bool:
        if time.monotonic() > claimed_at + self._store.lease_seconds / 2:
            return False  # After a stall, another replica may have sent it.
        if sent := await self._outbox.respond_at(read_routes(owed.data, time.time()), owed.outcome):
            await self._clear(session, [owed])
        return sent

    async def _clear(self, session: str, notices: list[Notice]) -> None:
        await self._call(partial(self._notices.clear, session, [n.id for n in notices]), always=True)

    async def _store_in_streams(self, session: str, notice: Notice) -> None:
        parts, results, audit = loads(notice.data), self._outbox.results, self._outbox.audit
        if park := parts.get("park"):
            await self._call(partial(self._store.index.add_park, (Entry(*park[0]), park[1])))
        for notification in parts.get("notify", ()):
            await self._call(partial(self._notifications.add, *notification))
        if letter := parts.get("letter"):
            await self._store_letter(letter, notice.id)
        if results.stream and (result := parts.get("result")):
            headers = encode_headers(result["headers"])
            reply = Reply(notice.outcome, session=session, user=result.get("user") or "")
            if refusal := await self._outbox.store_outcome(result["id"], headers, reply):
                log.error("an outcome was not stored", run_id=notice.id.partition(" ")[0], error=refusal)
        for kind, id_, record in parts.get("audit", ()) if audit.stream else ():
            while await audit.store(kind, id_, (), partial(fit_audit_record, record)):
                await asyncio.sleep(1)  # The request stays unacked, and /readyz says why.

    async def _store_letter(self, about: Parts, id_: str) -> None:
        """A notice that an early release stored has no `reason`: its letters were all of writes in doubt."""
        letter = Letter(
            about.get("reason", "in_doubt"), about["detail"], about["run_id"], about.get("wrote", True)
        )
        letter.user = about.get("user") or ""
        request = Request([], tenant=about["tenant"], env=about["env"], session_id=about["session_id"])
        frame = request_for_result(self._root, request.tenant, request.env, letter.run_id)
        self._metrics.count_letter(letter)
        await self._outbox.store_letter(letter, request, frame, id_)
        await self._notifications.add_letter(
            digest(id_), request.tenant, request.env, letter.reason, letter.run_id
        )
