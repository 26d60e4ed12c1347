"""A typed client for callers."""

import asyncio
import math
import ssl
import uuid
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import aclosing
from functools import partial
from typing import Any, Literal, Self

from aw_bridge.client.attachments import File, OverLimit, place_files, read_files, upload
from aw_bridge.client.exchange import Exchange, RequestChannel
from aw_bridge.connection.access import NatsAccess, server_urls
from aw_bridge.connection.errors import Unavailable
from aw_bridge.connection.link import Link, connect
from aw_bridge.protocol import requests as wire
from aw_bridge.protocol.frames import Frame
from aw_bridge.protocol.responses import (
    Erasure,
    HistoryTurn,
    LiveEvent,
    Response,
    RunResult,
    SessionStatus,
    failure,
)
from aw_bridge.protocol.retries import Retry
from aw_bridge.protocol.sessions import session_tag
from aw_digits import dumps, loads

_OVERHEAD = 32 * 1024
"""Room in a message for its headers, and for the names of attachments."""


class Client:
    """Calls agents over NATS. Use it in `async with`.

    After a lost connection, a request is sent again under the same dispatch id.

    A failed turn is a `Response` whose `ok` is false. TimeoutError means that no response came within `timeout`
    seconds, and the turn may yet run. Unavailable means that nothing took the request. ValueError means that the
    request is too large for the server or the stream.

    With `on_park="wait"` a call returns only when its run has ended, and `timeout` is the run's deadline.
    """

    def __init__(
        self,
        url: str = "nats://127.0.0.1:4222",
        *,
        tenant: str = "default",
        env: str = "default",
        root: str = "greentic.agentic",
        timeout: float = 120,
        user: str | None = None,
        password: str | None = None,
        token: str | None = None,
        nkey_file: str | None = None,
        creds_file: str | None = None,
        tls: ssl.SSLContext | None = None,
        on_park: Literal["answer", "wait"] = "answer",
        on_busy: Literal["queue", "interrupt"] | None = None,
    ) -> None:
        if on_park not in ("answer", "wait") or on_busy not in ("queue", "interrupt", None):
            raise ValueError("on_park must be answer or wait, and on_busy queue or interrupt")
        for name, value in (("tenant", tenant), ("env", env)):
            if not wire.NAME.fullmatch(value.encode()):
                raise ValueError(f"{name} must be 1 to 128 letters, digits, dots, dashes or underscores")
        if not wire.ROOT.fullmatch(root):
            raise ValueError("root must be a subject with no wildcard, such as greentic.agentic")
        if not 0 < timeout < math.inf:
            raise ValueError("timeout must be a positive number of seconds")
        self._access = NatsAccess(server_urls(url), user, password, token, nkey_file, creds_file, tls)
        self._headers = [(wire.TENANT, tenant.encode()), (wire.ENV, env.encode())]
        self._headers.append((wire.ON_PARK, on_park.encode()))
        if on_busy:
            self._headers.append((wire.ON_BUSY, on_busy.encode()))
        self._subject = f"{root}.request.v1".encode()
        self._timeout, self._root, self._tenant, self._env = timeout, root, tenant, env

    async def __aenter__(self) -> Self:
        link = Link(self._access)
        self._channel = RequestChannel(link, self._subject)
        self._link_task = asyncio.create_task(link.run(first=await connect(self._access)))
        await link.connected()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._link_task.cancel()
        await asyncio.wait([self._link_task])

    async def call(
        self,
        agent: str,
        text: str,
        *,
        session: str | None = None,
        input: Mapping[str, Any] | None = None,
        dispatch_id: str | None = None,
        on_event: Callable[[LiveEvent], None] | None = None,
        attachments: Iterable[File] = (),
        history: Iterable[Mapping[str, str]] = (),
        secrets: Mapping[str, str] | None = None,
    ) -> Response:
        """Run one turn. `input` adds fields for tools to read. Calls with one `dispatch_id` run once.

        Each of `attachments` is a path, or a mapping with `media_type` and one of `data`, `url` and `object`.
        `history` has turns of `user` and `reply`, which begin a session that has none. `secrets` are for tools alone.
        """
        given = _turn_input(text, session, input)
        return await self._ask(
            agent, "", given, dispatch_id, on_event, attachments, history=[*history], secrets=secrets
        )

    def stream(
        self,
        agent: str,
        text: str,
        *,
        session: str | None = None,
        input: Mapping[str, Any] | None = None,
        dispatch_id: str | None = None,
        attachments: Iterable[File] = (),
        history: Iterable[Mapping[str, str]] = (),
        secrets: Mapping[str, str] | None = None,
    ) -> AsyncGenerator[LiveEvent | Response]:
        """Like `call`, but yields the live events, and the response last."""
        given = _turn_input(text, session, input)
        return self._exchange(
            agent, "", given, dispatch_id, True, attachments, history=[*history], secrets=secrets
        )

    async def resume(
        self,
        session: str,
        park_id: str,
        *,
        approve: bool | Mapping[str, bool] | None = None,
        reason: str | None = None,
        extend: Mapping[str, float] | None = None,
        resolve: Mapping[str, Any] | None = None,
        by: str | None = None,
        groups: Iterable[str] = (),
        as_customer: bool | None = None,
        edit: Mapping[str, Mapping[str, Any]] | None = None,
        dispatch_id: str | None = None,
        on_event: Callable[[LiveEvent], None] | None = None,
        secrets: Mapping[str, str] | None = None,
    ) -> Response:
        """Carry on a parked run, with whichever of `approve`, `extend` and `resolve` its park asks for.

        `by` and `groups` say who decided. `edit` changes approved calls' arguments: {call_id: {argument: value}}.
        """
        decision: dict[str, Any] = {
            "approve": approve,
            "reason": reason,
            "extend": extend,
            "resolve": resolve,
        }
        decision |= {"groups": [*groups] or None, "as_customer": as_customer}
        given = _without_none({"session_id": session, "park_id": park_id, **decision, "by": by, "edit": edit})
        return await self._ask("-", "aw.resume", given, dispatch_id, on_event, secrets=secrets)

    async def complete(
        self,
        token: str,
        result: Any = None,
        *,
        error: str | None = None,
        dispatch_id: str | None = None,
        on_event: Callable[[LiveEvent], None] | None = None,
    ) -> Response:
        """Give the call that waits under `token` its result or its error, and get the run's next outcome."""
        given = {"token": token} | ({"result": result} if error is None else {"error": error})
        return await self._ask("-", "aw.complete", given, dispatch_id, on_event)

    async def take_over(self, session: str, *, by: str, dispatch_id: str | None = None) -> Response:
        """Give the session to a person. Its messages are then only stored, until `hand_back`."""
        return await self._ask("-", "aw.take_over", {"session_id": session, "by": by}, dispatch_id, None)

    async def say(self, session: str, text: str, *, by: str, dispatch_id: str | None = None) -> Response:
        """Answer as the person who has the session."""
        return await self._ask(
            "-", "aw.say", {"session_id": session, "by": by, "text": text}, dispatch_id, None
        )

    async def hand_back(self, session: str, *, by: str, dispatch_id: str | None = None) -> Response:
        return await self._ask("-", "aw.hand_back", {"session_id": session, "by": by}, dispatch_id, None)

    async def result(self, run_id: str) -> RunResult | None:
        """Return a run's state and latest outcome, or None if this tenant and env have no such run."""
        found = await self._operate("aw.result", run_id=run_id)
        return RunResult.model_validate(found) if found else None

    async def feedback(
        self, run_id: str, score: float, *, comment: str | None = None, by: str | None = None
    ) -> bool:
        """Score a run from 0 to 1, in the place of that person's earlier score. False if there is no such run."""
        return bool(await self._operate("aw.feedback", run_id=run_id, score=score, comment=comment, by=by))

    async def history(self, session: str, *, limit: int = 50, before: int | None = None) -> list[HistoryTurn]:
        """Return the session's last turns, oldest first. For earlier ones, pass the first one's number as `before`."""
        found = await self._operate("aw.history", session_id=session, limit=limit, before=before)
        return [*map(HistoryTurn.model_validate, found["turns"])]

    async def cancel(
        self, session: str | None = None, *, run_id: str | None = None, by: str | None = None
    ) -> bool:
        """Cancel the session's running or parked turn, or the run `run_id`. Return False if there was none.

        After a TimeoutError the cancel is still carried out, once a replica is up.
        """
        if (session is None) == (run_id is None):
            raise ValueError("give either a session or a run_id")
        given = _without_none({"session_id": session, "run_id": run_id, "by": by})
        found = await self._operate("aw.cancel", **given)
        return bool(found.get("cancelled"))

    async def status(self, session: str) -> SessionStatus:
        return SessionStatus.model_validate(await self._operate("aw.status", session_id=session))

    async def forget(self, session: str | None = None, *, user_id: str | int | None = None) -> bool:
        """As `erase`, but return only whether anything was stored."""
        return (await self.erase(session, user_id=user_id)).forgotten

    async def erase(
        self, session: str | None = None, *, user_id: str | int | None = None, by: str | None = None
    ) -> Erasure:
        """Cancel and erase a session, or all that a user has in any session, or both. `by` is for the audit stream."""
        if session is None and user_id is None:
            raise ValueError("give a session, a user_id or both")
        return Erasure(**await self._operate("aw.forget", session_id=session, user_id=user_id, by=by))

    async def _operate(self, operation: str, **given: Any) -> dict[str, Any]:
        response = await self._ask("-", operation, given, None, None)
        if response.error and response.error.code == "not_found":
            return {}
        if response.error:
            raise (ValueError if response.error.code == "invalid_request" else Unavailable)(
                response.error.message
            )
        assert response.output
        return response.output.model_dump(exclude_unset=True)

    async def _ask(
        self,
        agent: str,
        operation: str,
        given: dict[str, Any],
        dispatch_id: str | None,
        on_event: Callable[[LiveEvent], None] | None,
        files: Iterable[File] = (),
        **beside: Any,
    ) -> Response:
        async with aclosing(
            self._exchange(agent, operation, given, dispatch_id, on_event is not None, files, **beside)
        ) as items:
            async for item in items:
                if isinstance(item, Response):
                    return item
                if on_event:
                    on_event(item)
        raise AssertionError("an exchange ends with a response")

    async def _exchange(
        self,
        agent: str,
        operation: str,
        given: dict[str, Any],
        dispatch_id: str | None,
        stream: bool,
        files: Iterable[File],
        **beside: Any,
    ) -> AsyncGenerator[LiveEvent | Response]:
        """`beside` has the fields that go beside the input."""
        beside = {name: value for name, value in beside.items() if value}
        dispatch = (dispatch_id or uuid.uuid4().hex).encode()
        if b"\r" in dispatch or b"\n" in dispatch:
            raise ValueError("dispatch_id has a line break")
        # A call with no session uses its correlation id as one, so that id must be unique to the dispatch.
        headers = [*self._headers, (wire.DISPATCH_ID, dispatch), (wire.CORRELATION_ID, dispatch)]
        headers += [(wire.STREAM, b"true")] * stream
        timeout = self._timeout
        if files:
            try:
                timeout -= await self._attach(given, files, dispatch.decode(), len(dumps(beside)))
            except OverLimit as error:
                yield Response.model_validate_json(failure("invalid_request", str(error)))
                return

        def body(seconds: float) -> bytes:
            return dumps(
                {"target": agent, "operation": operation, "input": given, "deadline_ms": int(seconds * 1000)}
                | beside
            )

        async with aclosing(Exchange(self._channel, headers, body, timeout).frames()) as frames:
            async for frame in frames:
                if wire.EVENT.lower() in frame.headers:
                    yield LiveEvent.model_validate(loads(frame.body))
                else:
                    yield read_response(frame)
                    return

    async def _attach(
        self, given: dict[str, Any], files: Iterable[File], dispatch_id: str, more_bytes: int
    ) -> float:
        """Add the files to `given`, uploading the large ones. Return the seconds that this took."""
        link, clock = self._channel.link, asyncio.get_running_loop().time
        began, entries = clock(), await read_files(files)
        session = session_tag(self._tenant, self._env, wire.read_session_id(given) or dispatch_id)
        try:
            async with asyncio.timeout(self._timeout):
                room = (await link.connected()).max_payload - len(dumps(given)) - more_bytes - _OVERHEAD
                await place_files(entries, room, partial(upload, link, self._root, self._tenant, session))
        except TimeoutError:
            raise Unavailable(f"the attachments weren't stored in {self._timeout:g} s") from None
        given["attachments"] = [*(given.get("attachments") or ()), *entries]
        return clock() - began


def reaching(client: Client, access: NatsAccess) -> Client:
    """Make the client connect with `access`, which our commands build from the settings."""
    client._access = access
    return client


def use_channel(client: Client, channel: RequestChannel) -> Client:
    """Make the client use an open channel, so that many tenants share a connection. It needs no `async with`."""
    client._channel = channel
    return client


def watched(client: Client) -> Client:
    """Have the client's requests say that a console is listening to their sessions."""
    client._headers.append((wire.WATCHED, b"true"))
    return client


def asking_for(client: Client, keys: Iterable[str]) -> Client:
    """Have the client's requests say which of a console's users sent them."""
    client._headers.append((wire.ASKED_BY, " ".join(keys).encode()))
    return client


def read_response(frame: Frame) -> Response:
    response = Response.model_validate(loads(frame.body))
    if wire.REPLAYED.lower() in frame.headers:
        response.replayed = True
    return response


def _without_none(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _turn_input(text: str, session: str | None, more: Mapping[str, Any] | None) -> dict[str, Any]:
    return {**(more or {}), "user_text": text} | ({} if session in (None, "") else {"session_id": session})


async def resend(client: Client, request: Frame, retry: Retry) -> Response:
    """Publish a stored request under its original identity, and return the response. It interrupts no turn."""
    headers = [
        (name, value) for name, value in request.headers.items() if not name.startswith((b"aw-", b"nats-"))
    ]
    headers += [retry.header, (wire.ON_PARK, b"answer"), (wire.ON_BUSY, b"queue")]
    async with aclosing(
        Exchange(client._channel, headers, lambda _: request.body, client._timeout).frames()
    ) as frames:
        return read_response(await anext(frames))


def request_without_deadline(
    client: Client,
    operation: str,
    given: dict[str, Any],
    dispatch_id: str,
    *,
    awaited: bool,
    secrets: Mapping[str, str] | None = None,
) -> Exchange:
    """Build a request with no deadline, which is carried out even after the client has stopped waiting."""
    ids = [(name, dispatch_id.encode()) for name in (wire.DISPATCH_ID, wire.CORRELATION_ID)]
    mode = "await" if awaited else "fire_and_forget"
    body = dumps(
        {"target": "-", "operation": operation, "mode": mode, "input": given}
        | _without_none({"secrets": secrets})
    )
    return Exchange(
        client._channel, [*client._headers, *ids], lambda _: body, client._timeout, until_stored=not awaited
    )
