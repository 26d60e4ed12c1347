"""Puts the API and the pages together."""

from importlib.metadata import version
from pathlib import Path
from urllib.parse import urlencode

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from aw_serve.console.api import chat, operations, privacy
from aw_serve.console.api import runs as api_runs
from aw_serve.console.auth import Authenticator, is_api
from aw_serve.console.backend import Backend
from aw_serve.console.cors import Cors
from aw_serve.console.gate import Gate
from aw_serve.console.pages import (
    conversations,
    inbox,
    letters,
    overview,
    playground,
    runs,
    sign_in,
    versions,
)
from aw_serve.console.pages.render import render
from aw_serve.console.problems import Problem, describe_invalid
from aw_serve.console.protocols import ag_ui, ai_sdk, openai
from aw_serve.console.protocols.errors import api_failure, is_openai

API = [module.router for module in (chat, api_runs, privacy, operations, ai_sdk, ag_ui, openai)]
PAGES = [
    module.router for module in (sign_in, inbox, conversations, runs, overview, versions, letters, playground)
]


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
    app.add_middleware(Cors, users=backend.users)
    for router in (*API, api_runs.open_router):
        app.include_router(router)
    for router in PAGES:
        app.include_router(router, include_in_schema=False)
    app.add_api_route("/healthz", _healthz, include_in_schema=False)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    return app


async def _healthz() -> Response:
    """Report healthy even while a server is down, since the console is where people learn of the outage."""
    return PlainTextResponse("ok\n")


def _explain(request: Request, problem: Problem) -> Response:
    if is_api(request):
        return api_failure(request.scope["path"], problem)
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
    first, status = error.errors()[0], 400 if is_openai(request.scope["path"]) else 422
    return _explain(request, Problem(status, describe_invalid(first["loc"][1:] or first["loc"], first)))


async def _unrouted(request: Request, error: HTTPException) -> Response:
    message = "There is no such page or route." if error.status_code == 404 else f"{error.detail}."
    response = _explain(request, Problem(error.status_code, message))
    response.headers.update(error.headers or {})
    return response
