"""Sends a message for an HTTP caller, who may leave before its turn ends."""

import asyncio
import uuid
from base64 import b64decode
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from aw_bridge import Client
from aw_bridge.client.client import asking_for, watched
from aw_bridge.protocol.sessions import session_tag
from aw_ledger.errors import LaterFormat, LedgerDamaged
from aw_runtime.core.approvals import person_key
from aw_serve.console import conversations, hiding
from aw_serve.console.backend import Backend
from aw_serve.console.keys import session_for
from aw_serve.console.problems import Problem
from aw_serve.console.schemas import Turn
from aw_serve.console.streams.following import Batches, Body, Follower, with_an_end
from aw_serve.console.streams.view import RunView
from aw_serve.console.users import Customer, User
from aw_serve.queries.conversation import shown_calls
from aw_serve.queries.kept import find_run

_SHORTEST_SECRET = 8


@dataclass(frozen=True, slots=True)
class Message:
    """A message that its user may send. `tag` is the ledger's name for `session`."""

    backend: Backend
    user: User
    client: Client
    turn: Turn
    session: str
    tag: str
    id: str

    async def send(self) -> Body:
        body = await asyncio.shield(self.backend.outlasting(partial(self._ask, self.client)))
        if not self.user.customer:
            return body
        output = body.get("output") or {}
        run = await find_run(self.backend.stores, output["run_id"]) if output.get("parked") else None
        return hiding.in_response(body, shown_calls(run) if run else ())

    def stream(self, last_event_id: str | None = None, *, past_parks: bool = False) -> Batches:
        follower = Follower(self.backend, self.user, self.tag, last_event_id)
        batches = follower.turn(self._is_own, partial(self._ask, watched(self.client)), past_parks=past_parks)
        return with_an_end(batches) if past_parks else batches

    def _is_own(self, view: RunView) -> bool:
        return view.about.get("message_id") == self.id

    async def _ask(self, client: Client) -> Body:
        turn = self.turn
        try:
            async with self.backend.drain.limit():
                response = await client.call(
                    turn.agent,
                    turn.text,
                    session=self.session,
                    input=turn.input,
                    dispatch_id=self.id,
                    attachments=[
                        _decoded(file.model_dump(exclude_none=True)) for file in turn.attachments or ()
                    ],
                    history=[{"user": each["user"], "reply": each["reply"]} for each in turn.history or ()],
                    secrets=turn.secrets,
                )
        except ValueError as error:
            raise Problem(413, f"It can't be sent: {error}.") from None
        return response.model_dump(exclude_unset=True)


async def prepare_turn(
    backend: Backend, user: User, turn: Turn, tenant: str, env: str, key: str | None
) -> Message:
    """`key` is the message's own id, if it has one."""
    if customer := user.customer:
        turn = _as_customers(turn, customer)
        await check_rate(backend, customer)
    # Always name the session. The default is the dispatch id, which the caller chose and could be another session's.
    session = turn.session or (
        await session_for(backend, user, turn, tenant, env, key) if key else f"http-{uuid.uuid4().hex}"
    )
    tag, client = session_tag(tenant, env, session), await backend.client(tenant, env, turn.timeout)
    if customer:
        await conversations.claim(backend, customer, tag)
    elif backend.settings.on_ledger_error == "wait":
        with suppress(LedgerDamaged, LaterFormat):
            await backend.ledger.status(tag)
    client = client if customer else asking_for(client, map(person_key, user.names))
    return Message(backend, user, client, turn, session, tag, (key or "").strip() or uuid.uuid4().hex)


async def check_rate(backend: Backend, customer: Customer) -> None:
    if not await backend.ledger.users.admit(customer.digest, uuid.uuid4().hex, customer.requests_per_minute):
        raise Problem(429, "You are sending messages too quickly. Try again in a minute.")


def check_secrets(secrets: dict[str, str] | None) -> None:
    """A secret is masked in every result, so a short one would let a customer blank out words and numbers."""
    if any(len(value) < _SHORTEST_SECRET for value in (secrets or {}).values()):
        raise Problem(422, f"secrets: each must have {_SHORTEST_SECRET} characters or more.")


def _as_customers(turn: Turn, customer: Customer) -> Turn:
    if turn.agent not in customer.agents:
        raise Problem(403, f"You may talk only to: {', '.join(customer.agents)}.")
    if turn.input or turn.history:
        raise Problem(403, f"A customer can't give `{'input' if turn.input else 'history'}`.")
    if any(file.object is not None for file in turn.attachments or ()):
        raise Problem(403, "A customer can't attach an `object`. Send the file's `data`.")
    check_secrets(turn.secrets)
    return turn.model_copy(update={"input": {"user_id": customer.user_id}})


def _decoded(file: dict[str, Any]) -> dict[str, Any]:
    """Decode a file's base64, so that a large file can go to the object store. A replica refuses invalid base64."""
    with suppress(KeyError, ValueError):
        file["data"] = b64decode("".join(file["data"].split()), validate=True)
    return file
