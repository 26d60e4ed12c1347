"""Redacts the request in a dead letter, as its agent would have."""

import asyncio
from codecs import BOM_UTF8
from dataclasses import replace
from typing import Any

from pydantic_core import from_json, to_json

from aw_bridge.protocol.frames import Frame
from aw_bridge.protocol.letters import Letter
from aw_bridge.protocol.requests import OPERATIONS, Request
from aw_bridge.protocol.values import MAX_VALUES, count_values
from aw_runtime.core.keys import user_of
from aw_runtime.core.values import loggable
from aw_runtime.engine.parts import Redactor
from aw_runtime.engine.redaction import redact_input
from aw_serve.dispatch.rules.verdicts import UNAVAILABLE, Refuse
from aw_serve.packs.catalog import Catalog
from aw_serve.packs.generation import Generation
from aw_serve.packs.listing import Listing
from aw_serve.packs.pack import Pack

_SECONDS = 10
_AS_SENT = ("attachments", "edit")


def redacting_agents(packs: Generation, request: Request) -> list[tuple[Pack, Listing]]:
    """A request that names no agent counts as being for each of its tenant's."""
    named = request.operation not in OPERATIONS and packs.find(request.tenant, request.target)
    return [found for found in ([named] if named else packs.agents_of(request.tenant)) if found[1].redact]


async def redact_letter(
    catalog: Catalog, letter: Letter, request: Request, frame: Frame, *, run_code: bool
) -> tuple[Letter, Frame]:
    """If the redaction fails, no body is kept."""
    packs = catalog.current
    agents = redacting_agents(packs, request)
    if not (agents or letter.private):
        return letter, frame
    body, detail = frame.body if agents else b"", letter.detail
    try:
        with packs:
            async with asyncio.timeout(_SECONDS):
                for pack, listing in agents:
                    redactor = await pack.redactor(listing, run_code=run_code)
                    body, detail = await _redacted(body, request, redactor), await redactor.redact(detail)
    except Exception:
        body, detail = b"", loggable(detail)
    return replace(letter, detail=detail), replace(frame, body=body)


async def _redacted(body: bytes, request: Request, redactor: Redactor) -> bytes:
    """A body with nothing to redact is kept byte for byte."""
    if count_values(body) > MAX_VALUES:
        return b""
    try:
        sent: Any = from_json(body.removeprefix(BOM_UTF8), allow_inf_nan=False)
    except ValueError:
        masked: str = await redactor.redact(text := body.decode(errors="replace"))
        return body if masked == text else masked.encode()
    if isinstance(sent, dict) and "input" in sent:
        kept = await redactor.redact(sent | {"input": None})
        kept["input"] = await redact_input(sent["input"], redactor, None, _AS_SENT)
        # A letter that is changed can't be retried, so `user_id` is hidden only if something else had to be.
        if kept != sent and (user := user_of(request.tenant, request.env, sent["input"])):
            kept["input"]["user_id"] = user
    else:
        kept = await redactor.redact(sent)
    return body if kept == sent else to_json(kept)


async def redact_text(packs: Generation, request: Request, agent_id: str, text: str) -> str | Refuse:
    """For text that is stored in an agent's conversation, and that no turn sees first."""
    found = packs.find(request.tenant, agent_id)
    try:
        async with asyncio.timeout(_SECONDS):
            for pack, listing in [found] if found else redacting_agents(packs, request):
                text = await (await pack.redactor(listing)).redact(text) if text and listing.redact else text
    except Exception:
        return Refuse(
            "invoke_failed",
            UNAVAILABLE,
            transient=True,
            remembered=False,
            detail="the text can't be redacted",
        )
    return text
