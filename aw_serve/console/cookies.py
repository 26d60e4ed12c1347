"""The cookie that keeps a browser signed in. Any console can read it, with no shared secret and no store.

The cookie holds the user's token, encrypted with a key that is derived from the token's hash. So the cookie alone
doesn't reveal the token, the users file alone can't forge a cookie, and a new token ends the old token's cookies.
"""

import hmac
import time
from base64 import urlsafe_b64encode
from contextlib import suppress

from cryptography.fernet import Fernet, InvalidToken

from aw_serve.console.users import User, hash_of
from aw_serve.console.users_file import Users

NAME = "aw_console"
LIFE_SECONDS = 12 * 3600
_HINT_DIGITS = 8
"""A cookie starts with this much of the token's hash, which says whose key to try."""


def _fernet(token_sha256: str) -> Fernet:
    return Fernet(urlsafe_b64encode(hmac.digest(token_sha256.encode(), b"cookie", "sha256")))


def make_cookie(token: str) -> str:
    hashed = hash_of(token)
    return f"{hashed[:_HINT_DIGITS]}.{_fernet(hashed).encrypt(token.encode()).decode()}"


def read_cookie(cookie: str, users: Users) -> User | None:
    hint, _, encrypted = cookie.partition(".")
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
