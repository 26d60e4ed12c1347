"""Lets the pages of the origins that the users file lists call the API. No cookie goes with such a call."""

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from aw_serve.console.users_file import Users


class Cors:
    def __init__(self, app: ASGIApp, users: Users) -> None:
        self._app, self._users = app, users
        self._with_headers = CORSMiddleware(
            app,
            allow_origin_regex=".*",
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            expose_headers=("Retry-After", "X-Should-Retry"),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        origin = Headers(scope=scope).get("origin")
        is_listed = scope["path"].startswith("/v1/") and any(
            origin in each.origins for each in self._users.issuers
        )
        await (self._with_headers if is_listed else self._app)(scope, receive, send)
