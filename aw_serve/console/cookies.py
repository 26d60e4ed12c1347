"""The cookie that keeps a browser signed in. Any console can read it, with no shared secret and no store.

The cookie holds the user's token, encrypted with a key that is derived from the token's hash. So the cookie alone
doesn't reveal the token, the users file alone can't forge a cookie, and a new token ends the old token's cookies.

After single sign-on it holds the user's names and groups instead, encrypted with the client's secret.
"""

import hmac
import json
import time
from base64 import urlsafe_b64encode
from contextlib import suppress
from typing import Any

from cryptography.fernet import Fernet, InvalidToken
from fastapi import Request, Response

from aw_serve.console.users import User, hash_of
from aw_serve.console.users_file import Users

LIFE_SECONDS = 12 * 3600
_HINT_DIGITS = 8
"""A cookie starts with this much of the token's hash, which says whose key to try."""


def name_for(request: Request, purpose: str = "console") -> str:
    """A browser sends a host's cookies to all of its ports, so two consoles on one host need a name each."""
    port = request.headers.get("host", "").rpartition(":")[2]
    return f"aw_{purpose}_{port}" if port.isascii() and port.isdigit() else f"aw_{purpose}"


def set_cookie(
    request: Request, response: Response, value: str, seconds: int = LIFE_SECONDS, purpose: str = "console"
) -> None:
    https = request.scope["scheme"] == "https" or "https" in request.headers.get("x-forwarded-proto", "")
    # With SameSite=Strict, a link from a chat or an email would always ask the user to sign in again.
    response.set_cookie(
        name_for(request, purpose), value, seconds, secure=https, httponly=True, samesite="lax"
    )


def seal(secret: str, purpose: str, value: Any) -> str:
    return _fernet(f"{purpose} {secret}").encrypt(json.dumps(value).encode()).decode()


def unseal(secret: str, purpose: str, sealed: str) -> Any:
    """None if it wasn't sealed with that secret, for that purpose."""
    with suppress(InvalidToken, ValueError):
        return json.loads(_fernet(f"{purpose} {secret}").decrypt(sealed))
    return None


def _fernet(secret: str) -> Fernet:
    return Fernet(urlsafe_b64encode(hmac.digest(secret.encode(), b"cookie", "sha256")))


def make_cookie(token: str) -> str:
    hashed = hash_of(token)
    return f"{hashed[:_HINT_DIGITS]}.{_fernet(hashed).encrypt(token.encode()).decode()}"


def cookie_for_member(secret: str, user: User) -> str:
    return "sso." + seal(secret, "member", [user.names, [name for name, _ in user.groups], user.expires])


def read_cookie(cookie: str, users: Users) -> User | None:
    hint, _, encrypted = cookie.partition(".")
    if hint == "sso" and users.sign_in and (found := unseal(users.sign_in.secret, "member", encrypted)):
        return users.sign_in.member(*found) if time.time() < found[2] else None
    for hashed, user in users.by_hash.items():
        if hashed[:_HINT_DIGITS] == hint:
            with suppress(InvalidToken, ValueError):
                fernet = _fernet(hashed)
                # Fernet's own `ttl` would refuse a cookie from a console whose clock is a minute ahead.
                is_live = time.time() < fernet.extract_timestamp(encrypted) + LIFE_SECONDS
                if is_live and hmac.compare_digest(hash_of(fernet.decrypt(encrypted).decode()), hashed):
                    return user
    return None


def csrf_token(cookie: str) -> str:
    """Derive the CSRF token from the cookie, so that only pages served to the cookie's holder have it."""
    return hmac.new(cookie.encode(), b"csrf", "sha256").hexdigest()
