"""Redacts a request that becomes a dead letter."""

import asyncio
from dataclasses import replace
from typing import Any

from pydantic_core import from_json, to_json

from aw_bridge.jetstream.dead_letters import Letter
from aw_bridge.protocol.frames import Frame
from aw_bridge.protocol.requests import OPERATIONS, Request
from aw_bridge.worker.delivery import Delivery
from aw_runtime.core.keys import user_of
from aw_runtime.engine.faults import loggable
from aw_runtime.engine.parts import Redactor
from aw_runtime.engine.redaction import redact_input
from aw_serve.dispatch.decide import MAX_CRASHES
from aw_serve.packs.catalog import Catalog

_SECONDS = 10
_AS_SENT = ("attachments", "edit")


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
