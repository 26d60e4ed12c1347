"""What is told of a run beyond its dispatch's response. It is stored by the commit, sent, and only then cleared."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any

import structlog

from aw_bridge.protocol import requests as wire
from aw_bridge.protocol.frames import Frame, head_of
from aw_bridge.protocol.letters import Letter
from aw_bridge.protocol.responses import fit
from aw_bridge.worker.bridge import Bridge
from aw_digits import dumps, loads
from aw_ledger.records import Notice
from aw_ledger.run_lists import Entry
from aw_runtime.core.events import Event, Parked, Started
from aw_runtime.core.keys import idempotency_key
from aw_runtime.core.state import State
from aw_runtime.core.values import as_text
from aw_serve.dispatch.requesters import (
    decode_headers,
    encode_headers,
    ids_of,
    origin_of,
    read_routes,
    scope_of,
)
from aw_serve.sessions.audit import audit_records
from aw_serve.sessions.index import ParkEntry
from aw_serve.sessions.store import SessionStore

log = structlog.get_logger()
_SHOWN = 2000


def for_audit(events: Sequence[Event], parks_told: int) -> dict[str, Any]:
    """For what follows the last park that was committed. A park that the run has left already was never seen."""
    parks = [index for index, event in enumerate(events) if isinstance(event, Parked)]
    records = audit_records(events, parks[parks_told - 1] + 1 if parks_told else 0)
    return {"audit": [record for record in records if record[0] != "parked" or parks[-1] == len(events) - 1]}


def for_results(start: Started, id_: str, *, parked: bool) -> dict[str, Any]:
    headers = [*ids_of(start), *scope_of(start.tenant, start.env), *(origin_of(start) if parked else ())]
    return {"result": {"id": id_, "headers": decode_headers(headers)}}


def for_dead_letters(start: Started, letter: Letter) -> dict[str, Any]:
    about = {"tenant": start.tenant, "env": start.env, "session_id": start.session_id}
    why = {"reason": letter.reason, "detail": letter.detail, "wrote": letter.wrote}
    return {"letter": {**why, "run_id": start.run_id, **about}}


def letter_of_doubt(state: State) -> Letter:
    """Of a run that is about to expire with a write in doubt."""
    assert state.in_doubt
    call = state.in_doubt.checked.call
    detail = (
        f"its park expired, and nobody had said whether {call.name}({as_text(call.args)[:_SHOWN]}) happened;"
        f" its idempotency key is {idempotency_key(state, call)}"
    )
    return Letter("in_doubt", detail, state.start.run_id, wrote=True)


def for_parked_list(park: ParkEntry) -> dict[str, Any]:
    return {"park": park}


def stand_in(root: str, tenant: str, env: str, run_id: str) -> Frame:
    """The request in a dead letter that no message caused. To retry it only asks after the run."""
    body = dumps({"target": "-", "operation": "aw.result", "input": {"run_id": run_id}})
    return Frame(root.encode() + wire.REQUEST_SUFFIX, b"", head_of(scope_of(tenant, env)), body)


class Notifier:
    def __init__(self, store: SessionStore, bridge: Bridge, root: str) -> None:
        self._store, self._ledger, self._retry = store, store.ledger, store.retry
        self._link, self._outbox, self._root = bridge.link, bridge.outbox, root
        self.erase_letters = bridge.outbox.erase_letters
        self._clock = asyncio.get_running_loop().time

    async def send(self, session: str) -> None:
        """Return once each has been sent, here or elsewhere. A requester's response goes first: streams may be slow."""
        token, pause = self._store.new_token(), 0.005
        while True:
            await self._link.connected()
            asked_at, notices = (
                self._clock(),
                await self._retry.call(partial(self._ledger.notices, session, token)),
            )
            if not all([await self._respond(session, n, asked_at) for n in notices if n.owed and n.ours]):
                continue
            if others := [notice for notice in notices if notice.ours and not notice.owed]:
                for notice in others:
                    await self._store_in_streams(notice)
                await self._clear(session, others)
            if all(notice.ours for notice in notices):
                return
            await asyncio.sleep(pause := min(2 * pause, 0.5))

    async def _respond(self, session: str, owed: Notice, asked_at: float) -> bool:
        if self._clock() > asked_at + self._store.lease_seconds / 2:
            return False  # After a stall, another may have sent it.
        if sent := await self._outbox.respond_at(read_routes(owed.data), owed.outcome):
            await self._clear(session, [owed])
        return sent

    async def _clear(self, session: str, notices: list[Notice]) -> None:
        await self._retry.call(
            partial(self._ledger.clear_notices, session, [n.id for n in notices]), always=True
        )

    async def _store_in_streams(self, notice: Notice) -> None:
        told, results, audit = loads(notice.data), self._outbox.results, self._outbox.audit
        if park := told.get("park"):
            await self._retry.call(partial(self._store.index.add_park, (Entry(*park[0]), park[1])))
        if letter := told.get("letter"):
            request = wire.Request(
                [], tenant=letter["tenant"], env=letter["env"], session_id=letter["session_id"]
            )
            frame = stand_in(self._root, request.tenant, request.env, letter["run_id"])
            reason, wrote = letter.get("reason", "in_doubt"), letter.get("wrote", True)
            await self._outbox.store_letter(
                Letter(reason, letter["detail"], letter["run_id"], wrote), request, frame, notice.id
            )
        if results.stream and (result := told.get("result")):
            headers = encode_headers(result["headers"])
            if refusal := await results.keep("results", result["id"], headers, partial(fit, notice.outcome)):
                log.error("an outcome was not stored", run_id=notice.id.partition(" ")[0], error=refusal)
        for kind, id_, record in told.get("audit", ()) if audit.stream else ():
            while await audit.keep(kind, id_, (), partial(_fit_record, record)):
                await asyncio.sleep(1)  # The request stays unacked, and /readyz says why.


def _fit_record(record: dict[str, Any], room: int) -> bytes:
    if len(whole := dumps(record)) <= room:
        return whole
    calls = [{"call_id": call["call_id"], "name": call["name"]} for call in record.get("calls", ())]
    kept = {name: value for name, value in record.items() if name not in ("edit", "reason")}
    return dumps(kept | {"calls": calls, "truncated": True})
