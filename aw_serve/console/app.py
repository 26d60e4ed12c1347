"""Puts the API and the pages together."""

from importlib.metadata import version
from pathlib import Path
from urllib.parse import urlencode

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from aw_bridge.protocol.responses import failure
from aw_serve.console import api
from aw_serve.console.auth import Authenticator
from aw_serve.console.backend import Backend
from aw_serve.console.gate import Gate, is_api
from aw_serve.console.pages import inbox, overview, playground, runs, sign_in
from aw_serve.console.pages.render import render
from aw_serve.console.problems import Problem

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "60"}, 503: {"Retry-After": "2"}}


def make_app(backend: Backend, *, link_signs_in: bool = False) -> FastAPI:
    """Build the app. `link_signs_in` accepts a token in a URL, where browsers and proxies may record it."""
    app = FastAPI(
        title="aw-serve",
        version=version("aw-serve"),
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        # Telemetry would record paths, which may hold tokens.
        telemetry={"tracing": False, "metrics": False, "logs": False},
        exception_handlers={RequestValidationError: _invalid, HTTPException: _unrouted},
    )
    app.state.backend = backend
    app.state.auth = Authenticator(backend.users)
    app.state.link_signs_in = link_signs_in
    app.add_middleware(Gate, auth=app.state.auth, drain=backend.drain, explain=_explain)
    app.include_router(api.router)
    app.include_router(api.open_router)
    for page in (sign_in, inbox, runs, overview, playground):
        app.include_router(page.router, include_in_schema=False)
    app.add_api_route("/healthz", _healthz, include_in_schema=False)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    return app


async def _healthz() -> Response:
    """Report healthy even while a server is down, since the console is where people learn of the outage."""
    return PlainTextResponse("ok\n")


def _explain(request: Request, problem: Problem) -> Response:
    if is_api(request):
        body = failure(problem.code, problem.message, retryable=problem.retryable)
        return Response(body, problem.status, _HEADERS.get(problem.status), "application/json")
    if (
        problem.status == 401
        and "authorization" not in request.headers
        and "aw-script" not in request.headers
    ):
        here = request.scope["raw_path"] + b"?" * bool(query := request.scope["query_string"]) + query
        return RedirectResponse(
            f"/sign-in?{urlencode({'next': here if request.method == 'GET' else '/'})}", 303
        )
    return render(request, "problem.html", problem.status, problem=problem)


async def _invalid(request: Request, error: RequestValidationError) -> Response:
    first = error.errors()[0]
    where = ".".join(str(part)[:64] for part in first["loc"][1:] or first["loc"] if "[" not in str(part))
    fault = first["msg"].removeprefix("Value error, ")
    if where in ("cursor", "before") and first["type"] == "string_pattern_mismatch":
        fault = "pass the value that the previous page gave"
    return _explain(request, Problem(422, f"{where}: {fault}."))


async def _unrouted(request: Request, error: HTTPException) -> Response:
    message = "There is no such page or route." if error.status_code == 404 else f"{error.detail}."
    response = _explain(request, Problem(error.status_code, message))
    response.headers.update(error.headers or {})
    return response
