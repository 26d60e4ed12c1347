"""What the protocols' routes have in common: reading a message, a stored chat, and the run that is at work."""

import re
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from aw_runtime.core.history import Transcript
from aw_runtime.core.messages import Attachment
from aw_serve.console import conversations, hiding
from aw_serve.console.backend import Backend
from aw_serve.console.problems import Problem, describe_invalid
from aw_serve.console.protocols.parts import Part, Parts
from aw_serve.console.schemas import Turn
from aw_serve.console.streams.following import Batches, Follower, with_an_end
from aw_serve.console.streams.reader import Cursor, events_after
from aw_serve.console.streams.view import RunView
from aw_serve.console.users import User
from aw_serve.queries.runs import Run
from aw_serve.sessions.names import RUN_ID, tag_of

Model = TypeVar("Model", bound=BaseModel)
_MADE_UP = re.compile(rf"({RUN_ID.pattern}|earlier[0-9]+)-user")
MOST_TURNS, _LONGEST_ID = 200, 1024


@dataclass(frozen=True, slots=True)
class StoredTurn:
    """A turn that is at work has no `parts`, since its stream gives them all."""

    message_id: str
    text: str | None
    """None for a member of staff's turn."""
    run_id: str
    files: tuple[Attachment, ...]
    parts: list[Part]


def validated(model: type[Model], value: Any, *place: str) -> Model:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        raise Problem(422, describe_invalid([*place, *first["loc"]] or ["body"], first)) from None


def turn_of(**fields: Any) -> Turn:
    return validated(Turn, {name: value for name, value in fields.items() if value is not None})


def message_id(given: str) -> str:
    if _MADE_UP.fullmatch(given):  # Under this id, the message would run a second time.
        raise Problem(409, "That message has been answered, and can't be sent again.")
    if not (given.strip() and given.isprintable() and len(given) <= _LONGEST_ID):
        raise Problem(422, f"A message's `id` must be 1 to {_LONGEST_ID} printable characters.")
    return given


def attachment_at(url: str, media_type: str | None, name: str | None = None) -> dict[str, Any]:
    """An entry of `attachments`, for a `data:` URL or any other."""
    if not url.startswith("data:"):
        return {"media_type": media_type or "", "name": name, "url": url}
    header, _, data = url.removeprefix("data:").partition(",")
    if not header.endswith(";base64"):
        raise Problem(422, "A file's `data:` URL must be in base64.")
    return {"media_type": media_type or header.partition(";")[0], "name": name, "data": data}


async def stored_turns(backend: Backend, user: User, session: str) -> list[StoredTurn]:
    turns, _ = await conversations.read_turns(backend, user, session, MOST_TURNS)
    readable = (turn for turn in turns if not isinstance(turn, Run) or turn.state)
    stored = [
        _from_history(turn, n) if isinstance(turn, Transcript) else _from_run(user, turn)
        for n, turn in enumerate(readable)
    ]
    latest = {
        turn.message_id: turn for turn in stored
    }  # A message whose turn failed may have been sent again.
    return [turn for turn in stored if latest[turn.message_id] is turn]


def _from_run(user: User, turn: Run | RunView) -> StoredTurn:
    view = turn if isinstance(turn, RunView) else RunView.of(turn)
    told = [event for _, event in events_after(view, Cursor())]
    events = [event for event in told if "body" not in event or event is told[-1]]
    events = [hiding.in_event(event, view.shown) for event in events] if user.customer else events
    files, parts = turn.state.start.attachments if isinstance(turn, Run) and turn.state else (), Parts()
    drawn = [part for event in events for part in parts.of(event)] if view.response else []
    return StoredTurn(
        view.about["message_id"] or f"{view.run_id}-user",
        events[0]["text"] if events[0]["type"] == "input.message" else None,
        view.run_id,
        files,
        drawn,
    )


def _from_history(turn: Transcript, number: int) -> StoredTurn:
    name = turn.run_id or f"earlier{number}"
    event = {"type": "response", "run_id": name, "body": {"output": {"reply": turn.own_reply or turn.reply}}}
    return StoredTurn(
        f"{name}-user",
        None if turn.act else turn[0].content,
        name,
        turn[0].attachments or (),
        [*Parts().of(event)],
    )


async def run_at_work(backend: Backend, session: str) -> str | None:
    """None if the session is idle or parked."""
    if (run := (await backend.ledger.status(session)).run) and not run.park:
        return run.id
    return next((view.run_id for view in await backend.feeds.unstored_runs(session)), None)


def follow_run(backend: Backend, user: User, run_id: str) -> Batches:
    return with_an_end(Follower(backend, user, tag_of(run_id)).run(run_id))
