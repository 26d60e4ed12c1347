"""The token with which a call that waits is given its result."""

import hmac
import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from hashlib import blake2b
from typing import NamedTuple

from aw_runtime.core.state import State

TOKEN = re.compile(r"awt_([A-Za-z0-9_-]{8,700})_[0-9a-f]{32}")


class TokenClaims(NamedTuple):
    """What a token says about itself. Anyone can write this part, so only `is_own_token` proves it."""

    tenant: str
    env: str
    run_id: str
    call_id: str


def wait_token(state: State, call_id: str) -> str:
    """The token that completes a call. Empty if the run has no secret."""
    if not state.secret:
        return ""
    start = state.start
    named = " ".join(TokenClaims(start.tenant, start.env, start.run_id, call_id)).encode()
    proof = blake2b(named, key=state.secret.encode(), digest_size=16).hexdigest()
    return f"awt_{urlsafe_b64encode(named).rstrip(b'=').decode()}_{proof}"


def read_token(token: object) -> TokenClaims | None:
    if not (isinstance(token, str) and (found := TOKEN.fullmatch(token))):
        return None
    try:
        return TokenClaims(*urlsafe_b64decode(found[1] + "==").decode().rsplit(" ", 3))
    except (ValueError, TypeError):
        return None


def is_own_token(state: State, token: object) -> bool:
    named = read_token(token)
    return named is not None and hmac.compare_digest(wait_token(state, named.call_id), str(token))


def without_tokens(text: str) -> str:
    return TOKEN.sub("awt_***", text)
