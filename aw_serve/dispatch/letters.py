"""Makes a request's dead letter: whether it leaves one, and what of the request that keeps."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic_core import from_json, to_json

from aw_bridge.protocol.frames import Frame
from aw_bridge.protocol.letters import Letter
from aw_bridge.protocol.requests import OPERATIONS, Request
from aw_bridge.protocol.values import MAX_VALUES, count_values
from aw_bridge.worker.delivery import Delivery, Reply
from aw_ledger.errors import LaterFormat, LedgerDamaged, LedgerUnavailable
from aw_ledger.ledger import Ledger
from aw_runtime.core.keys import user_of
from aw_runtime.engine.faults import loggable
from aw_runtime.engine.parts import Redactor
from aw_runtime.engine.redaction import redact_input
from aw_serve.dispatch.decide import MAX_CRASHES
from aw_serve.dispatch.identity import CONTROL_OPERATIONS, Dispatch
from aw_serve.dispatch.retries import is_recent
from aw_serve.dispatch.verdicts import NEVER_CAME_BACK
from aw_serve.packs.catalog import Catalog
from aw_serve.sessions.queries import run_state
from aw_serve.telemetry.report import Report

_SECONDS = 10
_AS_SENT = ("attachments", "edit")
_LEDGER_SECONDS = 0.5
_LEDGER_FAULTS = (LedgerUnavailable, LedgerDamaged, LaterFormat, TimeoutError)
_READS = ("aw.status", "aw.result", "aw.history")


async def letter_for(ledger: Ledger, dispatch: Dispatch, reply: Reply, report: Report) -> Letter | None:
    """None if the request was forgotten, since its letter would keep its text."""
    request = dispatch.request
    if request.retry and reply.letter and _error_in(reply).get("retryable"):
        return None  # The letter that was retried stays.
    if not (letter := reply.letter or await _unheard_failure(ledger, dispatch, reply, report)):
        return None
    forgotten = bool(request.retry and request.fault)
    with suppress(*_LEDGER_FAULTS):
        async with asyncio.timeout(_LEDGER_SECONDS):
            forgotten = dispatch.origin < (await ledger.status(dispatch.session)).forgotten
            # A message that is delivered for the first time is ahead of all its later copies.
            sure = is_recent(ledger, dispatch) or not (dispatch.delivery.again or request.retry)
            if sure and not (forgotten or request.fault or request.operation in CONTROL_OPERATIONS):
                await ledger.watch(dispatch.session, dispatch.id)
    return None if forgotten else replace(letter, session_id=dispatch.session_id, session=dispatch.session)


def _error_in(reply: Reply) -> dict[str, Any]:
    error: dict[str, Any] = from_json(reply.body).get("error", {})
    return error


async def _unheard_failure(ledger: Ledger, dispatch: Dispatch, reply: Reply, report: Report) -> Letter | None:
    """For a `fire_and_forget` request that may work another time. Its redelivery makes the same letter."""
    request = dispatch.request
    if request.awaited or request.retry or request.operation in _READS or dispatch.delivery.timer:
        return None
    if reply.duplicate or report.outcome == "ok":
        return None
    error = _error_in(reply)
    if not (error.get("retryable") or error.get("cause") == "credentials"):  # A key can be put right.
        return None
    if error["code"] == "cancelled" and not await _was_orphaned(ledger, report.run_id):
        return None
    cause = f" ({error['cause']})" if "cause" in error else ""
    return Letter("failed", f"{error['code']}{cause}: {error['message']}", report.run_id)


async def _was_orphaned(ledger: Ledger, run_id: str) -> bool:
    """Nobody cancelled the run: it was closed while its message was on the way back from a dead replica."""
    with suppress(*_LEDGER_FAULTS):
        async with asyncio.timeout(_LEDGER_SECONDS):
            state = await run_state(ledger, run_id)
            return bool(state and state.detail == NEVER_CAME_BACK)
    return True  # A letter too many does less harm than a request that is lost.


async def redact_letter(catalog: Catalog, letter: Letter, delivery: Delivery) -> tuple[Letter, Frame]:
    """If it doesn't name its agent, it may be for any of the tenant's. If that can't be done, no body is kept."""
    packs, request, frame = catalog.current, delivery.request, delivery.frame
    named = request.operation not in OPERATIONS and packs.find(request.tenant, request.target)
    agents = [found for found in ([named] if named else packs.agents_of(request.tenant)) if found[1].redact]
    if not (agents or letter.private):
        return letter, frame
    body, detail = frame.body if agents else b"", letter.detail
    # A pack's code may be why it keeps coming back, and a crash here is counted nowhere else.
    run_code = letter.reason != "crashed" and delivery.count <= MAX_CRASHES
    try:
        with packs:
            async with asyncio.timeout(_SECONDS):
                for pack, listing in agents:
                    redactor = await pack.redactor(listing, run_code=run_code)
                    body, detail = await _redacted(body, request, redactor), await redactor.redact(detail)
    except Exception:
        body, detail = b"", loggable(detail)
    return replace(letter, detail=detail, redacted=body != frame.body), replace(frame, body=body)


async def _redacted(body: bytes, request: Request, redactor: Redactor) -> bytes:
    """The same bytes, if there is nothing to redact."""
    if count_values(body) > MAX_VALUES:
        return b""
    try:
        sent: Any = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError:
        masked: str = await redactor.redact(text := body.decode(errors="replace"))
        return body if masked == text else masked.encode()
    if isinstance(sent, dict) and "input" in sent:
        kept = await redactor.redact(sent | {"input": None})
        kept["input"] = await redact_input(sent["input"], redactor, None, _AS_SENT)
        # For a digest alone, it isn't worth losing a request that could be retried.
        if kept != sent and (user := user_of(request.tenant, request.env, sent["input"])):
            kept["input"]["user_id"] = user
    else:
        kept = await redactor.redact(sent)
    return body if kept == sent else to_json(kept)
