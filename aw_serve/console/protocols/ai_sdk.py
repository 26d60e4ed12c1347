"""The routes for the Vercel AI SDK's `useChat`."""

from base64 import b64encode
from collections.abc import Iterator
from typing import Any, Literal

from fastapi import Response
from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

from aw_runtime.core.messages import Attachment
from aw_serve.console import conversations
from aw_serve.console.api.routing import STREAMS, new_router, with_digits
from aw_serve.console.auth import Caller, ChatReader
from aw_serve.console.backend import Backend, Connections
from aw_serve.console.confirming import Answer, confirm
from aw_serve.console.problems import Problem
from aw_serve.console.protocols import chats
from aw_serve.console.protocols.ai_sdk_form import Json, chunks_of, message_of
from aw_serve.console.protocols.parts import Finished, Parts, Text
from aw_serve.console.schemas import Id, Name, Secrets, SessionId
from aw_serve.console.streams.following import Batches
from aw_serve.console.streams.reader import Sent
from aw_serve.console.streams.sse import EventStream, data
from aw_serve.console.turns import prepare_turn

router = new_router(own_errors=True)
_INLINE_BYTES = 8 * 2**20
"""A chat's latest files are in its messages, up to this size, since an <img> can't send a token."""


class _Camel(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)


class UiApproval(_Camel):
    id: Id
    approved: bool = False


class UiPart(_Camel):
    type: str
    state: str = ""
    approval: UiApproval | None = None
    text: str = ""
    url: str = ""
    media_type: str | None = None
    filename: str | None = None


class UiMessage(_Camel):
    id: str
    role: Literal["system", "user", "assistant"]
    parts: list[UiPart]


class UiChat(_Camel):
    """What `DefaultChatTransport` sends. Only the last message is read, and it may come alone as `message`."""

    id: SessionId
    messages: list[Any] = []
    message: Any = None
    trigger: str = "submit-message"
    message_id: str | None = None
    input: dict[str, Any] | None = None
    history: Any = None
    secrets: Secrets = None
    timeout: float | None = None


@router.post("/ai-sdk/{agent}", response_class=Response, responses=STREAMS)
async def ai_sdk_send(
    user: Caller,
    backend: Connections,
    agent: Id,
    chat: UiChat,
    tenant: Name | None = None,
    env: Name | None = None,
) -> Response:
    """Answer a chat's last message, as a UI message stream."""
    message = chats.validated(UiMessage, chat.message or next(reversed(chat.messages), None), "messages")
    if message.role != "user":
        session = await conversations.readable_session(backend, user, tenant, env, chat.id)
        return await _ui_stream(
            await confirm(backend, user, session, _answers_in(chat, message), chat.secrets)
        )
    if chat.trigger == "submit-message" and chat.message_id == message.id:
        raise Problem(422, "A message that has been sent can't be edited. Send a new one.")
    turn = chats.turn_of(
        agent=agent,
        session=chat.id,
        text="\n\n".join(part.text for part in message.parts if part.type == "text"),
        attachments=[
            chats.attachment_at(p.url, p.media_type, p.filename) for p in message.parts if p.type == "file"
        ],
        **chat.model_dump(include={"input", "history", "secrets", "timeout"}),
    )
    prepared = await prepare_turn(backend, user, turn, *user.scope(tenant, env), chats.message_id(message.id))
    return await _ui_stream(prepared.stream(past_parks=True))


@router.get(
    "/ai-sdk/{agent}/{chat:path}/stream",
    response_class=Response,
    responses=STREAMS | {204: {"description": "No turn is at work."}},
)
async def ai_sdk_resume(
    user: ChatReader,
    backend: Connections,
    agent: Id,
    chat: Id,
    tenant: Name | None = None,
    env: Name | None = None,
) -> Response:
    """Get the stream of the turn that is at work, from its start."""
    session = await conversations.readable_session(backend, user, tenant, env, chat)
    run_id = await chats.run_at_work(backend, session)
    return await _ui_stream(chats.follow_run(backend, user, run_id)) if run_id else Response(status_code=204)


@router.get("/ai-sdk/{agent}/{chat:path}", response_model=list[dict[str, Any]])
async def ai_sdk_messages(
    user: ChatReader,
    backend: Connections,
    agent: Id,
    chat: Id,
    tenant: Name | None = None,
    env: Name | None = None,
) -> Response:
    """Get a chat's messages. An answer that is still being given is left to its stream."""
    session = await conversations.readable_session(backend, user, tenant, env, chat)
    messages, room = list[Json](), _INLINE_BYTES
    for turn in reversed(await chats.stored_turns(backend, user, session)):
        files = []
        for number, file in enumerate(turn.files, 1):
            room -= file.size
            files.append(await _file_part(backend, turn.run_id, number, file, inline=room >= 0))
        text = [{"type": "text", "text": turn.text}] if turn.text or not files else []
        if turn.parts and (turn.text is not None or any(isinstance(part, Text) for part in turn.parts)):
            messages.append(message_of(turn.run_id, turn.parts))
        if turn.text is not None:
            messages.append({"id": turn.message_id, "role": "user", "parts": [*files, *text]})
    return with_digits(messages[::-1])


def _answers_in(chat: UiChat, last: UiMessage) -> list[Answer]:
    """The request names the message whose approvals have been answered, which side turns may have followed."""
    named = next(
        (each for each in chat.messages if isinstance(each, dict) and each.get("id") == chat.message_id), None
    )
    parts = (chats.validated(UiMessage, named, "messages") if named else last).parts
    answered = [part.approval for part in parts if part.approval and part.state == "approval-responded"]
    if not answered:
        raise Problem(422, "The last message must be the user's, or answer a request for approval.")
    return [Answer(each.id, each.approved) for each in answered]


async def _file_part(backend: Backend, run_id: str, number: int, file: Attachment, *, inline: bool) -> Json:
    url = file.url or f"/v1/runs/{run_id}/attachments/{number}"
    if inline and (content := await conversations.read_attachment(backend, run_id, file)) is not None:
        url = f"data:{file.media_type};base64,{b64encode(content).decode()}"
    return {"type": "file", "mediaType": file.media_type, "url": url} | (
        {"filename": file.name} if file.name else {}
    )


async def _ui_stream(batches: Batches) -> Response:
    parts = Parts()

    def encode(sent: Sent) -> Iterator[bytes]:
        for part in parts.of(sent.event):
            yield from map(data, chunks_of(part))
            if isinstance(part, Finished):
                yield b"data: [DONE]\n\n"

    stream = await EventStream.of(batches, encode)
    stream.headers["X-Vercel-AI-UI-Message-Stream"] = "v1"
    return stream
