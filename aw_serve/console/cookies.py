"""A browser's sign-in. It needs no shared secret and no store, so any console can read another's cookie.

The cookie holds the user's token, enciphered under that token's hash with its expiry. So the cookie alone doesn't
give the token, the users file alone doesn't give a cookie, and a new token ends the old one's cookies.
"""

import hashlib
import hmac
import secrets
import time

from aw_serve.console.users import User, hash_of
from aw_serve.console.users_file import Users

NAME = "aw_console"
LIFE_SECONDS = 12 * 3600


def _cipher(data: bytes, token_sha256: str, about: str) -> bytes:
    stream = hashlib.shake_256(f"{token_sha256} {about}".encode()).digest(len(data))
    return bytes(a ^ b for a, b in zip(data, stream, strict=True))


def make_cookie(token: str) -> str:
    hashed = hash_of(token)
    about = f"{hashed[:8]}.{int(time.time()) + LIFE_SECONDS}.{secrets.token_hex(16)}"
    return f"{about}.{_cipher(token.encode(), hashed, about).hex()}"


def read_cookie(cookie: str, users: Users) -> User | None:
    about, _, sealed = cookie.rpartition(".")
    try:
        hint, expires, _ = about.split(".")
        data, live = bytes.fromhex(sealed), time.time() < int(expires)
    except ValueError:
        return None
    for hashed, user in users.by_hash.items() if live and len(hint) == 8 else ():
        if hashed.startswith(hint) and hmac.compare_digest(
            hashlib.sha256(_cipher(data, hashed, about)).hexdigest(), hashed
        ):
            return user
    return None


def csrf_token(cookie: str) -> str:
    """Only a page that was served to the cookie's holder has it."""
    return hmac.new(cookie.encode(), b"csrf", "sha256").hexdigest()
