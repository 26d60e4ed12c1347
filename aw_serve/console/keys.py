"""Chooses the session for a turn that has an `Idempotency-Key` and names no session.

Duplicates are detected within a session, so a repeat must get the same session as its original.
"""

import json

from aw_bridge.protocol.sessions import session_tag
from aw_ledger.errors import LedgerUnavailable
from aw_ledger.ledger import Ledger
from aw_runtime.core.keys import user_of
from aw_serve.console.backend import Backend
from aw_serve.console.problems import Problem
from aw_serve.console.schemas import Turn
from aw_serve.console.users import User
from aw_serve.dispatch.rules.responses import run_id_in
from aw_serve.queries.runs import read_run
from aw_serve.sessions.names import digest, named_dispatch


async def session_for(backend: Backend, user: User, turn: Turn, tenant: str, env: str, key: str) -> str:
    """Return the session's id. Raises a 422 if the user has sent the key with another agent or `user_id`."""
    user_id = (turn.input or {}).get("user_id")
    # Such as 1.5, or an object
    unusual_id = None if user_id in (None, "") else json.dumps(user_id, sort_keys=True)
    purpose = turn.agent, user_of(tenant, env, turn.input) or unusual_id
    owner = digest(json.dumps([tenant, env, user.name, key]))
    # The agent and user id are part of the name, so that two customers stay apart even while Redis is down.
    session = f"http-{digest(json.dumps([owner, *purpose]))}"
    try:
        if await _is_repeat_from_before_upgrade(backend.ledger, tenant, env, key, purpose):
            return f"http-{digest(key)}"
        life = backend.settings.result_ttl_seconds + turn.timeout
        if await backend.ledger.bind(f"key.{owner}", session, life) != session:
            raise _reused()
    except LedgerUnavailable:
        if backend.settings.on_ledger_error == "wait":
            raise
    return session


async def _is_repeat_from_before_upgrade(
    ledger: Ledger, tenant: str, env: str, key: str, purpose: tuple[str, str | None]
) -> bool:
    """Whether release 0.1.0 stored a turn with this key.

    That release named the session by the key alone. Under a new name, the repeat would run again.
    """
    tag = session_tag(tenant, env, f"http-{digest(key)}")
    if open_run := (await ledger.status(tag)).run:
        run_id = open_run.id
    elif stored := await ledger.result(tag, named_dispatch(key)):
        run_id = run_id_in(stored.body)
    else:
        return False
    if not ((run := await read_run(ledger, run_id)) and run.state):
        if open_run:
            raise Problem(503, "A turn with that Idempotency-Key has just begun. Send it again.")
        return True  # The result is a refusal, or has been forgotten.
    start = run.state.start
    if (run.agent, start.user or user_of(tenant, env, start.input)) != purpose:
        raise _reused()
    return True


def _reused() -> Problem:
    return Problem(422, "Idempotency-Key: it has been used with another `agent` or `input.user_id`.")
