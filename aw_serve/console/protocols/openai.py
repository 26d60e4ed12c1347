"""The routes for OpenAI's clients, to which each agent is a model."""

import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from mimetypes import guess_type
from typing import Annotated, Any

from fastapi import Header, Request, Response
from pydantic import BaseModel

from aw_ledger.errors import LedgerUnavailable
from aw_serve.console.agents import agents_in, read_directory
from aw_serve.console.api.routing import STREAMS, Key, new_router, with_digits
from aw_serve.console.auth import Caller
from aw_serve.console.backend import Backend, Connections
from aw_serve.console.problems import Problem
from aw_serve.console.protocols import chats
from aw_serve.console.protocols.parts import Finished, Parts
from aw_serve.console.schemas import Id, Name, Secrets
from aw_serve.console.streams.reader import Sent
from aw_serve.console.streams.sse import EventStream, data
from aw_serve.console.turns import prepare_turn
from aw_serve.console.users import User
from aw_serve.sessions.names import digest

router = new_router(own_errors=True)
_RETRIES_SECONDS, _STATUS_SECONDS = 180, 5
_STATUSES = {
    "agent_not_found": 404,
    "cancelled": 409,
    "session_busy": 429,
    "token_budget_exceeded": 429,
    "overloaded": 503,
    "unavailable": 503,
    "timeout": 504,
} | dict.fromkeys(("invalid_request", "context_too_long", "guardrail_denied", "refused", "too_large"), 400)


class _File(BaseModel):
    url: str = ""
    file_data: str = ""
    filename: str | None = None


class ContentPart(BaseModel):
    type: str
    text: str = ""
    image_url: _File | None = None
    file: _File | None = None


class ChatMessage(BaseModel):
    role: str
    content: str | list[ContentPart] | None = None

    @property
    def parts(self) -> list[ContentPart]:
        return (
            self.content
            if isinstance(self.content, list)
            else [ContentPart(type="text", text=self.content or "")]
        )

    @property
    def text(self) -> str:
        return "\n\n".join(part.text for part in self.parts if part.type == "text")


class CompletionRequest(BaseModel):
    """Sampling settings and system messages are ignored, since the agent has its own."""

    model: Id
    messages: list[ChatMessage]
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    user: str | None = None
    n: int | None = None
    tools: Any = None
    functions: Any = None
    input: dict[str, Any] | None = None
    secrets: Secrets = None


@router.post("/chat/completions", response_model=dict[str, Any], responses=STREAMS)
async def openai_complete(
    user: Caller,
    backend: Connections,
    request: Request,
    given: CompletionRequest,
    key: Key = None,
    session: Annotated[Id | None, Header(alias="Aw-Session")] = None,
    tenant: Name | None = None,
    env: Name | None = None,
) -> Response:
    """Answer the last message. With no `Aw-Session`, the earlier ones are a new session's history."""
    from aw_serve.console.protocols.openai_form import Completion  # OpenAI's types take long to import.

    _check(given)
    last, names_user = given.messages[-1], given.user and not user.customer
    turn = chats.turn_of(
        agent=given.model,
        session=session,
        text=last.text,
        attachments=[_attachment(part) for part in last.parts if part.type != "text"],
        history=None if session else _history(given.messages[:-1]),
        input={"user_id": given.user, **(given.input or {})} if names_user else given.input,
        secrets=given.secrets,
    )
    key = key or await _key_for_retries(backend, user, request, session)
    message, parts = (
        await prepare_turn(backend, user, turn, *user.scope(tenant, env), key),
        Parts(confirms=False),
    )
    with_usage = bool((given.stream_options or {}).get("include_usage"))
    completion = Completion(digest(message.id), given.model, message.session, with_usage=with_usage)

    def encode(sent: Sent) -> Iterator[bytes]:
        for part in parts.of(sent.event):
            yield from map(data, completion.chunks_of(part))
            if isinstance(part, Finished):
                yield b"data: [DONE]\n\n"

    if not given.stream:
        return with_digits(completion.whole(_outcome({"type": "response", "body": await message.send()})))
    batches = message.stream(past_parks=True)
    # The status waits for the first event, so that a refusal is an error of the right class.
    first, until = list[Sent](), time.monotonic() + _STATUS_SECONDS
    while not first and time.monotonic() < until:
        first = await anext(batches)
    if first and "body" in first[0].event:
        await batches.aclose()
        _outcome(first[0].event)
    return EventStream(first, batches, encode)


@router.get("/models")
async def openai_models(user: Caller, backend: Connections, tenant: Name | None = None) -> dict[str, Any]:
    """List the agents that the user may talk to."""
    tenant, settings = user.scope(tenant, None)[0], backend.settings
    names = (
        user.customer.agents if user.customer else agents_in(await read_directory(settings), settings, tenant)
    )
    return {
        "object": "list",
        "data": [{"id": name, "object": "model", "created": 0, "owned_by": "aw-serve"} for name in names],
    }


def _check(given: CompletionRequest) -> None:
    if given.tools or given.functions:
        raise Problem(400, "An agent has its own tools, so a request can't bring any.")
    if given.n not in (None, 1):
        raise Problem(400, "n: an agent gives one answer.")
    if not given.messages or given.messages[-1].role != "user":
        raise Problem(400, "messages: the last one must be the user's.")


def _outcome(response: dict[str, Any]) -> Finished:
    """Raises the response's error, if the turn has failed."""
    *_, end = Parts().of(response)
    assert isinstance(end, Finished)
    if error := end.error:
        code = "model_not_found" if error["code"] == "agent_not_found" else error["code"]
        raise Problem(_STATUSES.get(error["code"], 502), error["message"], code, retryable=error["retryable"])
    return end


def _history(messages: list[ChatMessage]) -> list[dict[str, str]]:
    turns: list[dict[str, str]] = []
    for message in messages:
        if message.role == "user" or (message.role == "assistant" and not turns):
            turns.append({"user": message.text if message.role == "user" else "", "reply": ""})
        if message.role == "assistant":
            turns[-1]["reply"] = "\n\n".join(filter(None, (turns[-1]["reply"], message.text)))
    return turns


def _attachment(part: ContentPart) -> dict[str, Any]:
    if part.image_url:
        url = part.image_url.url  # A provider goes by a picture's bytes, and not by this guess.
        return chats.attachment_at(
            url, None if url.startswith("data:") else guess_type(url)[0] or "image/jpeg"
        )
    if part.file and part.file.file_data.startswith("data:"):
        return chats.attachment_at(part.file.file_data, None, part.file.filename)
    raise Problem(400, "A message's content may have `text`, `image_url`, and a `file` with a `data:` URL.")


async def _key_for_retries(backend: Backend, user: User, request: Request, session: str | None) -> str | None:
    """OpenAI's SDKs send no key, but count their attempts. A retry gets the key of the last first attempt."""
    if (attempt := request.headers.get("x-stainless-retry-count")) is None:
        return None
    name = digest(repr([user.name, session, request.url.query, await request.body()]))
    bind = partial(
        backend.ledger.bind, f"key.{name}", uuid.uuid4().hex, _RETRIES_SECONDS, anew=attempt == "0"
    )
    try:
        return await bind(sure=True)
    except LedgerUnavailable as error:
        if backend.settings.on_ledger_error == "wait":
            raise
        # If Redis is only short of replicas, a key that its master alone has is better than none.
        if error.partial:
            with suppress(LedgerUnavailable):
                return await bind()
        return None
