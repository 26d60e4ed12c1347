"""The route for AG-UI clients, such as CopilotKit."""

from collections.abc import Iterator
from typing import Annotated, Any

from ag_ui import core as ag
from ag_ui.encoder import EventEncoder
from fastapi import Body, Response

from aw_serve.console import conversations
from aw_serve.console.api.routing import STREAMS, new_router
from aw_serve.console.auth import Caller
from aw_serve.console.backend import Backend, Connections
from aw_serve.console.confirming import Answer, confirm
from aw_serve.console.problems import Problem
from aw_serve.console.protocols import chats
from aw_serve.console.protocols.ag_ui_form import Thread
from aw_serve.console.protocols.parts import Finished, Parts
from aw_serve.console.schemas import Id, Name
from aw_serve.console.streams.following import Batches
from aw_serve.console.streams.reader import Sent
from aw_serve.console.streams.sse import MEDIA_TYPE, EventStream
from aw_serve.console.turns import prepare_turn
from aw_serve.console.users import User

router = new_router()
_FORWARDED = ("input", "history", "secrets", "timeout")


@router.post("/ag-ui/{agent}", response_class=Response, responses=STREAMS)
async def ag_ui_run(
    user: Caller,
    backend: Connections,
    agent: Id,
    body: Annotated[dict[str, Any], Body(description="AG-UI's `RunAgentInput`.")],
    tenant: Name | None = None,
    env: Name | None = None,
) -> Response:
    """Answer a thread's last user message. With none, give the thread's messages and any turn that is at work."""
    given = chats.validated(ag.RunAgentInput, body)
    if not given.thread_id:
        raise Problem(422, "threadId: it can't be empty.")
    forwarded = given.forwarded_props if isinstance(given.forwarded_props, dict) else {}
    if given.resume:
        session = await conversations.readable_session(backend, user, tenant, env, given.thread_id)
        answers, secrets = (
            [*map(_answer, given.resume)],
            chats.turn_of(agent=agent, text="", secrets=forwarded.get("secrets")).secrets,
        )
        thread = Thread(given.thread_id, given.run_id, given.messages)
        return await _stream(
            thread,
            [thread.started()],
            await confirm(backend, user, session, answers, secrets),
            answers[-1].park_id,
        )
    asked = [
        (n, message) for n, message in enumerate(given.messages, 1) if isinstance(message, ag.UserMessage)
    ]
    if not asked:
        return await _reopen(
            backend,
            user,
            given,
            await conversations.readable_session(backend, user, tenant, env, given.thread_id),
        )
    count, message = asked[-1]
    content = (
        [ag.TextInputContent(text=message.content)] if isinstance(message.content, str) else message.content
    )
    turn = chats.turn_of(
        agent=agent,
        session=given.thread_id,
        text="\n\n".join(part.text for part in content if part.type == "text"),
        attachments=[_attachment(part) for part in content if part.type != "text"],
        **{name: forwarded.get(name) for name in _FORWARDED},
    )
    prepared = await prepare_turn(backend, user, turn, *user.scope(tenant, env), chats.message_id(message.id))
    thread = Thread(given.thread_id, given.run_id, given.messages[:count])
    # What follows the user's message is an earlier attempt's answer, which is about to come again.
    opening = [thread.started(), *([thread.snapshot()] if given.messages[count:] else [])]
    return await _stream(thread, opening, prepared.stream(past_parks=True))


async def _reopen(backend: Backend, user: User, given: ag.RunAgentInput, session: str) -> Response:
    thread = Thread(given.thread_id, given.run_id, ())
    turns = await chats.stored_turns(backend, user, session)
    for turn in turns:
        thread.messages += (
            [] if turn.text is None else [ag.UserMessage(id=turn.message_id, content=turn.text)]
        )
        for part in turn.parts:
            _ = [*thread.events_of(part)]
    opening = [thread.started(), thread.snapshot()]
    if at_work := next((turn.run_id for turn in reversed(turns) if not turn.parts), None):
        return await _stream(thread, opening, chats.follow_run(backend, user, at_work))
    asking = next((end for turn in turns if isinstance(end := turn.parts[-1], Finished) and end.park), None)
    return Response(b"".join(map(_encoded, [*opening, thread.finished(asking)])), media_type=MEDIA_TYPE)


async def _stream(thread: Thread, opening: list[ag.BaseEvent], batches: Batches, name: str = "") -> Response:
    parts, first = Parts(name), b"".join(map(_encoded, opening))

    def encode(sent: Sent) -> Iterator[bytes]:
        return (_encoded(event) for part in parts.of(sent.event) for event in thread.events_of(part))

    return await EventStream.of(batches, encode, first)


def _answer(entry: ag.ResumeEntry) -> Answer:
    """An interrupt that was cancelled is declined."""
    approved = entry.payload.get("approved") if isinstance(entry.payload, dict) else entry.payload
    if entry.status == "resolved" and not isinstance(approved, bool):
        raise Problem(422, 'resume: a payload must be {"approved": true} or {"approved": false}.')
    return Answer(entry.interrupt_id, entry.status == "resolved" and approved is True)


def _encoded(event: ag.BaseEvent) -> bytes:
    return EventEncoder().encode(event).encode()


def _attachment(part: Any) -> dict[str, Any]:
    source, name = part.source, part.metadata.get("filename") if isinstance(part.metadata, dict) else None
    if source.type == "data":
        return {"media_type": source.mime_type, "name": name, "data": source.value}
    if source.type != "url":
        raise Problem(422, "Send a file's `data` or its `url`.")
    return chats.attachment_at(source.value, source.mime_type, name)
