"""All that is kept of a session or a user, as lines of JSON. Each line has a `kind`."""

from base64 import b64encode
from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing
from typing import Any

from aw_bridge.connection.errors import Denied
from aw_bridge.connection.roll_call import call_roll
from aw_bridge.connection.socket import Socket
from aw_bridge.jetstream import dead_letters
from aw_bridge.jetstream.objects import Objects
from aw_bridge.jetstream.stored import StoredMessage
from aw_bridge.protocol.sessions import session_tag
from aw_digits import loads
from aw_ledger.records import time_of
from aw_ledger.run_lists import TOP, Place
from aw_ledger.users import owner_of
from aw_runtime.core.codec import encode_event, encode_turn
from aw_runtime.core.history import Transcript
from aw_runtime.core.keys import user_in, user_of
from aw_runtime.core.messages import Attachment
from aw_serve.queries.conversation import shown_turn
from aw_serve.queries.kept import turns_of_session
from aw_serve.queries.letters import summary_of
from aw_serve.queries.runs import Run
from aw_serve.queries.text import when
from aw_serve.queries.versions import read_feedback
from aw_serve.record.quotes import event_without_quotes, turn_without_quotes
from aw_serve.record.values import Scope
from aw_serve.sessions.stores import Stores
from aw_serve.sessions.users import scope_of
from aw_serve.settings import Settings
from aw_serve.streams.search import Kind, StreamSearch
from aw_serve.wiring import topology

Line = dict[str, Any]
_TURNS_AT_ONCE = 200


class Export:
    def __init__(self, settings: Settings, stores: Stores, search: StreamSearch, socket: Socket) -> None:
        self._settings = settings
        self._stores, self._ledger, self._search, self._socket = stores, stores.ledger, search, socket

    async def lines(
        self, tenant: str, env: str, session_id: str | None, user_id: str | None
    ) -> AsyncIterator[Line]:
        user = user_of(tenant, env, {"user_id": user_id}) or ""
        scope = await scope_of(self._stores, session_id and session_tag(tenant, env, session_id), user)
        for variable in await self._stores_out_of_reach():
            yield {
                "kind": "not_exported",
                "place": variable,
                "why": "the replicas have it set, and this process doesn't",
            }
        runs = set[str]()
        for session in sorted(scope.whole | scope.shared):
            async for line in self._session(scope, session):
                runs.add(line.get("run_id") or "")
                yield line
        for line in await self._facts(owner_of(user)) if user else ():
            yield line
        for kind in self._search.streams:
            try:
                async for message, owner in self._search.find(self._socket, kind, scope):
                    if scope.covers(owner.session, owner.user) or (owner.run_id and owner.run_id in runs):
                        yield _message_line(kind, message)
            except Denied as error:
                yield {"kind": "not_exported", "place": kind, "why": str(error)}

    async def _stores_out_of_reach(self) -> list[str]:
        async with aclosing(call_roll(self._socket, topology(self._settings).roll_call, 1)) as replicas:
            replica = await anext(replicas, None)
        return (
            [name for name in replica.stores if name not in self._settings.optional_stores] if replica else []
        )

    async def _session(self, scope: Scope, session: str) -> AsyncIterator[Line]:
        whole, files = session in scope.whole, list[Attachment]()
        for turn in await self._turns(session):
            start = turn.state.start if isinstance(turn, Run) and turn.state else None
            if isinstance(turn, Transcript) and scope.covers(session, turn.user):
                files += turn[0].attachments or ()
                stored = encode_turn(turn) if whole else turn_without_quotes(encode_turn(turn))
                yield {
                    "kind": "turn",
                    "session_digest": session,
                    **shown_turn(turn),
                    "history": loads(stored),
                }
            elif isinstance(turn, Run) and start and scope.covers(session, user_in(start)):
                files += start.attachments
                yield {
                    "kind": "run",
                    **turn.summary(),
                    **shown_turn(turn),
                    "events": _events(turn, whole=whole),
                }
                for each in (await read_feedback(self._stores, [turn.id])).get(turn.id, ()):
                    yield {"kind": "feedback", "run_id": turn.id, **each}
        async for line in self._files(
            session, {file.digest: file for file in files if not file.url}.values()
        ):
            yield line
        for line in [*await self._notes(session), *await self._facts(session)] if whole else ():
            yield line

    async def _turns(self, session: str) -> list[Run | Transcript]:
        turns: list[Run | Transcript] = []
        before: Place | None = TOP
        while before:
            page, before = await turns_of_session(self._stores, session, _TURNS_AT_ONCE, before)
            turns[:0] = page
        return turns

    async def _files(self, session: str, files: Iterable[Attachment]) -> AsyncIterator[Line]:
        """Only the files whose bytes are still kept."""
        for file in files:
            try:
                if file.object:
                    data = await Objects(self._socket).get(file.object, file.size, file.digest)
                else:
                    data = await self._ledger.attachment(session, file.digest or "", file.size)
            except Denied as error:
                yield {"kind": "not_exported", "place": "attachments", "why": str(error)}
                continue
            if data is not None:
                about = {"name": file.name, "media_type": file.media_type, "digest": file.digest}
                yield {"kind": "attachment", **about, "data": b64encode(data).decode()}

    async def _notes(self, session: str) -> list[Line]:
        kept = (await self._stores.record.memory(session, "notes")).items if self._stores.record else {}
        notes = kept | await self._ledger.notebook.notes(session)
        return [{"kind": "note", "key": key, "value": value} for key, value in notes.items()]

    async def _facts(self, owner: str) -> list[Line]:
        saved, changed_at = await self._ledger.notebook.facts(owner)
        if self._stores.record and changed_at is None:
            saved = (await self._stores.record.memory(owner, "facts")).items | saved
        return [
            {"kind": "fact", "text": text, "at": when(time_of(position))} for text, position in saved.items()
        ]


def _events(run: Run, *, whole: bool) -> list[dict[str, Any]]:
    """The journal, without the secret from which wait tokens are made."""
    events = [{k: v for k, v in loads(encode_event(event)).items() if k != "secret"} for event in run.events]
    return events if whole else [*map(event_without_quotes, events)]


def _message_line(kind: Kind, message: StoredMessage) -> Line:
    body = message.frame.body
    match kind:
        case "dead_letters":
            letter = dead_letters.decode(message)
            return {
                "kind": "dead_letter",
                **summary_of(letter),
                "request": letter.frame.body.decode(errors="replace"),
            }
        case "results":
            return {"kind": "result", "at": when(message.time.timestamp()), "response": loads(body)}
        case "audit":
            return {"kind": "audit", "subject": message.frame.subject.decode(), "record": loads(body)}
