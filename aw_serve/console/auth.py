"""Authenticates a request's user, and checks their rights."""

import hmac
import time
from collections import Counter
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, Request

from aw_serve.console import cookies
from aw_serve.console.customers import Tokens
from aw_serve.console.problems import Problem
from aw_serve.console.users import Right, User, hash_of
from aw_serve.console.users_file import Users

MAX_WRONG_TOKENS = {"sign-in": 10, "api": 100}
"""Wrong tokens allowed from one address in a minute. A valid token always passes, so nobody can be locked out."""
_MAX_ADDRESSES = 10_000


def is_api(request: Request) -> bool:
    return bool(request.scope["path"].startswith("/v1/"))


@dataclass(slots=True)
class Visit:
    """What the gate learns about a request before its route runs."""

    user: User | None = None
    csrf: str = ""
    """The expected CSRF token. It is set only if the user was identified by a cookie."""
    form: dict[str, str] | None = None

    def check_csrf(self, request: Request) -> None:
        given = request.headers.get("x-csrf-token") or (self.form or {}).get("csrf", "")
        if self.csrf and not hmac.compare_digest(given.encode(), self.csrf.encode()):
            raise Problem(
                403, "The page is out of date, or the request lacks its CSRF token. Reload the page."
            )


class Authenticator:
    def __init__(self, users: Users) -> None:
        self._users, self.tokens = users, Tokens()
        self._wrong: Counter[tuple[str, str]] = Counter()
        self._minute_began = time.monotonic()

    async def identify(self, request: Request, visit: Visit) -> None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        is_bearer = scheme.lower() == "bearer"  # Any other scheme is meant for a proxy.
        if is_bearer and token.count(".") == 2 and is_api(request):
            visit.user = await self.tokens.customer_with(token.strip(), self._users.issuers)
        elif is_bearer:
            visit.user = await self.user_with(token, request, "api")
        elif (cookie := request.cookies.get(cookies.name_for(request))) and (
            user := cookies.read_cookie(cookie, self._users)
        ):
            visit.user, visit.csrf = user, cookies.csrf_token(cookie)

    async def user_with(self, token: str, request: Request, entry_point: str) -> User:
        if user := self._users.by_hash.get(hashed := hash_of(token.strip())):
            return user
        if time.monotonic() > self._minute_began + 60:
            self._wrong, self._minute_began = Counter(), time.monotonic()
        key = entry_point, request.client.host if request.client and len(self._wrong) < _MAX_ADDRESSES else ""
        if self._wrong[key] >= MAX_WRONG_TOKENS[entry_point]:
            raise Problem(429, "There have been too many wrong tokens. Try again in a minute.")
        self._wrong[key] += 1
        await self._users.reload()  # The user may have been added just now.
        if user := self._users.by_hash.get(hashed):
            return user
        raise Problem(401, "That token isn't known.")


def visit_of(request: Request) -> Visit:
    visit: Visit = request.scope["visit"]
    return visit


def _requires(right: Right) -> Any:
    async def user_of(request: Request) -> User:
        user = visit_of(request).user
        assert user
        user.check(right)
        return user

    return Depends(user_of)


Caller = Annotated[User, _requires("run turns")]
ChatReader = Annotated[User, _requires("follow chats")]
HistoryReader = Annotated[User, _requires("read histories")]
Forgetter = Annotated[User, _requires("forget")]
RunReader = Annotated[User, _requires("read runs")]
Canceller = Annotated[User, _requires("cancel")]
Viewer = Annotated[User, _requires("oversee")]
Approver = Annotated[User, _requires("decide")]
Operator = Annotated[User, _requires("operate")]
