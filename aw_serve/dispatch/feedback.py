"""`aw.feedback`, which keeps a person's score for a run in the record."""

import asyncio

from aw_runtime.core.codec import Unreadable, decode_state
from aw_runtime.core.values import clean
from aw_serve.dispatch.redaction import redact_text
from aw_serve.dispatch.rules.identity import Dispatch
from aw_serve.dispatch.rules.verdicts import LEDGER_AWAY, NOT_FOUND, UNREADABLE, Refuse
from aw_serve.packs.catalog import Catalog
from aw_serve.record.values import Feedback, NeedsDatabase
from aw_serve.sessions.stores import Stores

MAX_COMMENT = 4000
_ATTEMPTS, _PAUSE_SECONDS = 25, 0.2


async def keep_feedback(stores: Stores, catalog: Catalog, dispatch: Dispatch) -> Refuse | None:
    """Safe to repeat. A run reaches the record a moment after its response, so this waits for that."""
    request, run_id = dispatch.request, dispatch.named_run
    score, comment, by = map(dispatch.given.get, ("score", "comment", "by"))
    if not stores.record:
        return Refuse("invalid_request", f"{NeedsDatabase('Feedback')}.")
    if isinstance(score, bool) or not (isinstance(score, int | float) and 0 <= score <= 1):
        return Refuse("invalid_request", "input.score must be a number from 0 to 1.")
    if not all(
        text is None or (isinstance(text, str) and len(text) <= MAX_COMMENT) for text in (comment, by)
    ):
        return Refuse(
            "invalid_request",
            f"input.comment and input.by must be text, of {MAX_COMMENT} characters at most.",
        )
    journal = run_id and (
        await stores.ledger.journal(dispatch.session, run_id) or await stores.recorded_journal(run_id)
    )
    try:
        start = decode_state(journal).start if journal else None
    except Unreadable as error:
        return Refuse("invoke_failed", UNREADABLE, detail=str(error))
    if not (start and (start.tenant, start.env) == (request.tenant, request.env)):
        return NOT_FOUND
    with catalog.current as packs:
        comment = comment and await redact_text(packs, request, start.spec.agent_id, clean(comment))
    if isinstance(comment, Refuse):
        return comment
    given = Feedback(start.run_id, dispatch.origin, float(score), by and clean(by), comment or None)
    for _ in range(_ATTEMPTS):
        if await stores.record.add_feedback(dispatch.session, given):
            return None
        await asyncio.sleep(_PAUSE_SECONDS)
    return LEDGER_AWAY
