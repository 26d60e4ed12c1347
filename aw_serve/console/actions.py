"""The actions that the API and the pages share: resume, complete, cancel, forget and retry."""

import json
import uuid
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any

import structlog
from pydantic_core import to_json

from aw_bridge import Response
from aw_bridge.client.client import read_response, request_without_deadline
from aw_bridge.protocol.responses import Erasure
from aw_bridge.protocol.values import MAX_VALUES, TOO_MANY, count_values
from aw_ledger.errors import LaterFormat, LedgerDamaged
from aw_runtime.core.events import Completed, Parked, Resumed
from aw_runtime.core.resume import NOTHING_PARKED, NOTHING_WAITS, InvalidResume, NotQualified, check_resume
from aw_runtime.core.staff import NOT_WITH_HUMAN
from aw_runtime.core.tokens import is_own_token, read_token
from aw_serve.console.backend import Backend
from aw_serve.console.problems import Problem, no_such_run
from aw_serve.console.users import User
from aw_serve.queries.kept import need_record
from aw_serve.queries.letters import NotRetried, retry_letter
from aw_serve.queries.runs import Run, read_run
from aw_serve.sessions.names import RUN_ID, digest, tag_of

log = structlog.get_logger()
ANSWER_SECONDS = 25
"""How long to wait for a response. Proxies commonly give up after 30 s."""
_STORE_SECONDS = 5
_ENVELOPE_VALUES = 4
"""The JSON values that a request adds to its input: the outer object, target, operation and mode."""


async def resume(
    backend: Backend,
    user: User,
    run: Run,
    given: dict[str, Any],
    key: str | None = None,
    seconds: float = ANSWER_SECONDS,
    secrets: dict[str, str] | None = None,
) -> Response | None:
    """Send a decision on a park. Return its response, or None if it is stored but not yet answered.

    A decision that is sent twice, or by two people of whom one is enough, takes effect once. A repeat with the same
    `key` gets the same response.
    """
    return await prepare_resume(backend, user, run, given, key, seconds, secrets)()


def who_decides(user: User, tenant: str, *, as_customer: bool = False) -> dict[str, Any]:
    """The fields of a resume's input that say who sends it. The sender's own word for them is never taken."""
    if as_customer:
        return {"by": "customer", "groups": [], "also_known_as": [], "as_customer": True}
    return {
        "by": user.name,
        "groups": user.groups_in(tenant),
        "also_known_as": [*user.aliases],
        "as_customer": False,
    }


def prepare_resume(
    backend: Backend,
    user: User,
    run: Run,
    given: dict[str, Any],
    key: str | None,
    seconds: float,
    secrets: dict[str, str] | None,
) -> Callable[[], Awaitable[Response | None]]:
    """Check a decision now, since a replica may refuse it after the user has stopped waiting. Returns what sends it."""
    state, park_id, as_customer = run.state, given["park_id"], bool(user.customer or given.get("as_customer"))
    user.check("run turns" if as_customer else "decide")
    if as_customer and (more := given.keys() - {"park_id", "approve", "reason", "as_customer"}):
        raise Problem(403, f"A customer can only confirm or decline, with no `{min(more)[:64]}`.")
    is_current_park = state and state.park and state.park.id == park_id
    may_repeat = key and any(isinstance(event, Parked) and event.id == park_id for event in run.events)
    if not (state and (may_repeat or is_current_park)):
        raise _already_decided(run, user)
    # The decision is part of the id, so that a denial is never answered as the approval that had its key.
    dispatch_id = digest(json.dumps([user.name, key, given], sort_keys=True)) if key else uuid.uuid4().hex
    given = (
        given
        | {"session_id": state.start.session_id}
        | who_decides(user, run.tenant, as_customer=as_customer)
    )
    has_decided = key and any(
        isinstance(e, Resumed) and (e.park_id, e.by) == (park_id, given["by"]) for e in run.events
    )
    try:
        if is_current_park and not has_decided:
            check_resume(state, given)
    except InvalidResume as invalid:
        raise Problem(
            403 if isinstance(invalid, NotQualified) else 422, str(invalid), "invalid_resume"
        ) from None

    async def send() -> Response | None:
        response = await _send(
            backend, run, "aw.resume", given, dispatch_id, seconds, awaited=True, secrets=secrets
        )
        if response and (error := response.error) and not response.output:
            if error.message == NOTHING_PARKED:
                raise _already_decided(await read_run(backend.ledger, run.id) or run, user)
            raise Problem(503 if error.retryable else 403 if has_decided else 422, error.message, error.code)
        return response

    return send


async def act(
    backend: Backend,
    user: User,
    scope: tuple[str, str],
    session: str,
    kind: str,
    text: str | None,
    key: str | None,
) -> Response:
    """Take a conversation over, say something in it, or hand it back. A repeat with the same `key` does nothing."""
    if kind == "say" and not (text or "").strip():
        raise Problem(422, "text: write what you want to say.")
    client, id_ = (
        await backend.client(*scope, ANSWER_SECONDS),
        key and digest(json.dumps([user.name, key, kind, text])),
    )
    try:
        if kind == "say":
            response = await client.say(session, text or "", by=user.name, dispatch_id=id_)
        else:
            response = await (client.take_over if kind == "take_over" else client.hand_back)(
                session, by=user.name, dispatch_id=id_
            )
    except ValueError as error:
        raise Problem(413, f"It can't be sent: {error}.") from None
    if error_ := response.error:
        raise (
            Problem(409, error_.message)
            if error_.message == NOT_WITH_HUMAN
            else Problem(503, error_.message, error_.code)
        )
    return response


def _already_decided(run: Run, user: User) -> Problem:
    if user.customer:
        return Problem(409, "That is no longer waiting for you.")
    if run.fault:
        return Problem(409, f"The run can't be read: {run.fault}.", "unreadable")
    by = next((by for event in reversed(run.events) if (by := getattr(event, "by", None))), None)
    who = f"The last decision was {by}'s" if by else "Nothing waits for that decision"
    return Problem(
        409, f"{who}, and the run's status is now \u201c{run.status}\u201d. Yours changed nothing."
    )


async def complete(backend: Backend, token: str, given: dict[str, Any]) -> None:
    """Send a waiting call its result, and return once that is stored.

    A repeat is accepted and changes nothing, as webhook senders expect.
    """
    named = read_token(token)
    # A webhook isn't sent again after a 404, so first make sure that this Redis is still the master.
    if named and RUN_ID.fullmatch(named.run_id):
        with suppress(LedgerDamaged, LaterFormat):
            await backend.ledger.status(tag_of(named.run_id), sure=True)
    run = named and await read_run(backend.ledger, named.run_id)
    if run and run.fault:
        raise Problem(503, "The run can't be read right now.")
    if not (named and run and run.state and is_own_token(run.state, token)):
        raise Problem(404, NOTHING_WAITS)
    if any(isinstance(e, Completed) and e.call_id == named.call_id and not e.timed_out for e in run.events):
        return
    if not any(
        pending.checked.call.id == named.call_id and not pending.outcome for pending in run.state.batch
    ):
        raise Problem(409, "The call is no longer waiting: it timed out, or its run has ended.")
    given = given | {"token": token}
    dispatch_id = digest(to_json(given).decode())
    response = await _send(backend, run, "aw.complete", given, dispatch_id, _STORE_SECONDS, awaited=False)
    if response and (error := response.error) and not response.output:
        raise Problem(503 if error.retryable else 409, error.message, error.code)


async def _send(
    backend: Backend,
    run: Run,
    operation: str,
    given: dict[str, Any],
    dispatch_id: str,
    seconds: float,
    *,
    awaited: bool,
    secrets: dict[str, str] | None = None,
) -> Response | None:
    # Checked here, since nobody may be waiting for a replica's refusal.
    if count_values(to_json(given)) > MAX_VALUES - _ENVELOPE_VALUES:
        raise Problem(413, TOO_MANY)
    client = await backend.client(run.tenant, run.env, seconds)
    in_stream = backend.settings.jetstream  # With no stream, only a response shows that the request arrived.
    exchange = request_without_deadline(
        client, operation, given, dispatch_id, awaited=awaited or not in_stream, secrets=secrets
    )
    try:
        async with aclosing(exchange.frames()) as frames:
            async for frame in frames:
                return read_response(frame)
    except ValueError as error:
        raise Problem(413, f"It can't be sent: {error}.") from None
    except TimeoutError:
        if not exchange.stored:
            silent = (
                "NATS didn't say whether it has the request" if in_stream else "No replica has answered yet"
            )
            raise Problem(503, f"{silent}. It is safe to send it again.") from None
    return None


async def cancel(backend: Backend, user: User, run: Run) -> None:
    if run.phase != "ended" and run.env:
        client = await backend.client(run.tenant, run.env, ANSWER_SECONDS)
        if await client.cancel(run_id=run.id, by=user.name):
            log.info("cancelled a run", run_id=run.id, user=user.name)
            return
    raise Problem(409, "The run has ended already.")


async def forget(
    backend: Backend, user: User, tenant: str, env: str, session: str | None, user_id: str | int | None
) -> Erasure:
    await backend.ledger.health.ping()
    return await (await backend.client(tenant, env, ANSWER_SECONDS)).erase(
        session, user_id=user_id, by=user.name
    )


async def give_feedback(backend: Backend, user: User, run: Run, score: float, comment: str | None) -> None:
    need_record(backend.stores, "Feedback")
    if not (run.state and (run.state.at_rest or run.state.parks)):
        raise Problem(409, "The run has no outcome yet.")
    client = await backend.client(run.tenant, run.env, ANSWER_SECONDS)
    try:
        is_kept = await client.feedback(
            run.id, score, comment=comment, by="customer" if user.customer else user.name
        )
    except ValueError as error:
        raise Problem(422, str(error)) from None
    if not is_kept:
        raise no_such_run()


async def dismiss(backend: Backend, user: User, number: int) -> None:
    letters = await backend.letters()
    if not ((found := await letters.get(number)) and user.sees(found.tenant)):
        raise Problem(404, "There is no such dead letter.")
    await letters.delete(number)
    log.info("dismissed a dead letter", number=number, user=user.name)


async def retry(backend: Backend, user: User, number: int, *, force: bool) -> Response:
    letters = await backend.letters()
    if not ((found := await letters.get(number)) and user.sees(found.tenant)):
        raise Problem(404, "There is no such dead letter.")
    try:
        client = await backend.client(found.tenant, found.env, ANSWER_SECONDS)
        return await retry_letter(letters, found, client, force=force)
    except NotRetried as error:
        raise Problem(409, f"It wasn't sent: {error}." + " Retry with `force`." * error.forceable) from None
    except ValueError as error:
        raise Problem(413, f"It can't be sent: {error}.") from None
