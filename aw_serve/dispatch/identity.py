"""Which requests are duplicates, and the names under which the ledger knows them."""

import itertools
import json
import secrets
import zlib
from hashlib import blake2b

from aw_bridge.protocol.requests import MAX_ID, Request
from aw_ledger.ledger import Ticket

CONTROL_OPERATIONS = ("aw.cancel", "aw.status", "aw.forget")
_ANONYMOUS = "agentic-dispatch:"
_PROCESS = secrets.token_hex(8)
_numbers = itertools.count()


def _digest(text: str, size: int = 16) -> str:
    return blake2b(text.encode(), digest_size=size).hexdigest()


def new_token() -> str:
    return f"{_PROCESS}-{next(_numbers)}"


def session_tag(tenant: str, env: str, session_id: str) -> str:
    return _digest(f"{tenant} {env} {session_id}", 12)


def tag_of(run_id: str) -> str:
    return run_id.partition("-")[0]


def session_mark(session_id: str) -> str:
    """Narrows a search of the index to a session, without putting the session's id there."""
    return f"{zlib.crc32(session_id.encode()):08x}"


def identify(request: Request, position: str, delivery: int, dedup: str) -> Ticket:
    """Also gives a session of its own to a request that has none."""
    by_key = request.key and request.operation not in CONTROL_OPERATIONS
    if by_key and dedup == "key":
        identity = f"key {request.key}"
    elif request.dispatch_id:
        identity = f"id {request.dispatch_id}"
    elif by_key and dedup == "auto":
        identity = "body " + json.dumps(
            [request.key, request.target, request.operation, request.input], sort_keys=True
        )
    else:
        identity = f"position {position}"
    if not request.session_id:
        own = request.dispatch_id or position
        request.session_id = _ANONYMOUS + (
            own if len(own.encode()) + len(_ANONYMOUS) <= MAX_ID else _digest(own)
        )
    tag = session_tag(request.tenant, request.env, request.session_id)
    # A redelivery makes the same run id, so idempotency keys hold even if the ledger was in memory.
    return Ticket(tag, _digest(identity), position, delivery, new_token(), f"{tag}-{_digest(position, 6)}")
