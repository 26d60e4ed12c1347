"""Reads a conversation for a user of the console. A customer gets only a session that nobody else has used."""

import time
from typing import Any

from aw_bridge.jetstream.objects import Objects
from aw_bridge.protocol.sessions import session_tag
from aw_ledger.run_lists import TOP, Place
from aw_runtime.core.history import Transcript
from aw_runtime.core.keys import user_in
from aw_runtime.core.messages import Attachment
from aw_serve.console import hiding
from aw_serve.console.backend import Backend
from aw_serve.console.problems import Problem, no_such_run
from aw_serve.console.streams.view import RunView
from aw_serve.console.users import Customer, User
from aw_serve.queries import kept
from aw_serve.queries.conversation import shown_calls, shown_turn
from aw_serve.queries.runs import Run
from aw_serve.queries.text import when
from aw_serve.sessions.names import RUN_ID, tag_of

PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")
AnyTurn = Run | RunView | Transcript
"""A turn with a journal, one that has yet to store its journal, or one whose journal is no longer kept."""


async def claim(backend: Backend, customer: Customer, session: str) -> None:
    """Make the session the customer's, or raise a 403. Of two who begin a session at once, one is refused."""
    users, position = await _users_of(backend, session), f"{time.time_ns():019}"
    is_theirs = users <= {customer.digest}
    if not (
        is_theirs
        and await backend.ledger.users.claim(session, customer.digest, position, is_known=bool(users))
    ):
        raise _not_yours()


async def readable_session(
    backend: Backend, user: User, tenant: str | None, env: str | None, session_id: str
) -> str:
    """The ledger's name for the session. Raises a 403."""
    session = session_tag(*user.scope(tenant, env), session_id)
    if user.customer and await _users_of(backend, session) - {user.customer.digest}:
        raise _not_yours()
    return session


async def readable_run(backend: Backend, user: User, run_id: str, tenant: str | None, env: str | None) -> Run:
    """Raises a 404 for a run that isn't the user's to see."""
    run = await kept.find_run(backend.stores, run_id)
    if not run and RUN_ID.fullmatch(run_id):  # Only its replica knows of a side turn that has just begun.
        views = await backend.feeds.unstored_runs(tag_of(run_id))
        begun = (
            Run(run_id, "running", v.about["tenant"], v.about["env"]) for v in views if v.run_id == run_id
        )
        run = next(begun, None) or await kept.find_run(backend.stores, run_id)
    if not (run and user.sees(run.tenant) and tenant in (None, run.tenant) and env in (None, run.env)):
        raise no_such_run()
    if user.customer:
        users = await _users_of(backend, tag_of(run_id)) | ({_user_of(run)} if run.state else set())
        if users != {user.customer.digest}:
            raise no_such_run()
    if run.fault:
        raise Problem(409, f"The run can't be read: {run.fault}.", "unreadable")
    return run


async def read_turns(
    backend: Backend, user: User, session: str, count: int, before: Place = TOP
) -> tuple[list[AnyTurn], Place | None]:
    """As `kept.turns_of_session`, with the turn that has just begun."""
    begun = (
        {view.run_id: view for view in await backend.feeds.unstored_runs(session)} if before == TOP else {}
    )
    stored, earlier = await kept.turns_of_session(backend.stores, session, count, before)
    turns: list[AnyTurn] = []
    for turn in stored:
        view = begun.pop(turn.id, None) if isinstance(turn, Run) else None
        turns.append(view if view and isinstance(turn, Run) and not turn.state else turn)
    turns += begun.values()
    return [turn for turn in turns if not user.customer or _user_of(turn) == user.customer.digest], earlier


def shown_to(user: User, turn: AnyTurn) -> dict[str, Any]:
    shown = _shown_view(turn) if isinstance(turn, RunView) else shown_turn(turn)
    return (
        hiding.in_turn(shown, shown_calls(turn) if isinstance(turn, Run) else ()) if user.customer else shown
    )


async def read_attachment(backend: Backend, run_id: str, file: Attachment) -> bytes | None:
    """None for a file that is no longer kept, or that was only a `url`."""
    if file.object:
        return await Objects(await backend.socket()).get(file.object, file.size, file.digest)
    return await backend.ledger.attachment(tag_of(run_id), file.digest, file.size) if file.digest else None


def _shown_view(view: RunView) -> dict[str, Any]:
    about, message = view.about, view.told[0].event
    item = {"kind": "user"} | {name: message[name] for name in ("text", "attachments") if name in message}
    turn = {"run_id": view.run_id, "at": when(about["at"]), "agent": about["agent"], "state": "running"}
    return (
        turn
        | {"outcome": None, "items": [item]}
        | ({"message_id": about["message_id"]} if about["message_id"] else {})
    )


def _user_of(turn: AnyTurn) -> str | None:
    if isinstance(turn, Run):
        return user_in(turn.state.start) if turn.state else None
    return turn.about["user"] if isinstance(turn, RunView) else turn.user


async def _users_of(backend: Backend, session: str) -> set[str]:
    """The empty string stands for the messages that named no user. An open conversation needs no database."""
    users, record = backend.ledger.users, backend.stores.record
    found = {*await users.of_session(session)} | ({""} if await users.has_had_no_user(session) else set())
    return found or (await record.users_of(session) if record else found)


def _not_yours() -> Problem:
    return Problem(403, "That conversation isn't yours. Begin one with a new id.")
