"""Signing in and out."""

import re
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse

from aw_serve.console import cookies
from aw_serve.console.auth import visit_of
from aw_serve.console.backend import Connections
from aw_serve.console.pages.render import render
from aw_serve.console.problems import Problem

router = APIRouter()
_OWN_PAGE = re.compile(
    r"/(inbox|runs|conversations?|customer|dead-letters|overview|versions|playground)([/?][!-~]*)?"
)


@router.get("/")
async def home(request: Request) -> Response:
    user = visit_of(request).user
    return RedirectResponse("/inbox" if user and user.may("oversee") else "/playground", 303)


@router.get("/sign-in")
async def sign_in_page(
    request: Request, then: Annotated[str, Query(alias="next")] = "/", token: str = ""
) -> Response:
    if token and request.app.state.link_signs_in:
        return await _sign_in(request, token, "/playground")
    return _form(request, then)


@router.get("/sign-in/provider")
async def to_provider(
    request: Request, backend: Connections, then: Annotated[str, Query(alias="next", max_length=1500)] = "/"
) -> Response:
    from aw_serve.console import sign_on

    if not (config := backend.users.sign_in):
        return RedirectResponse("/sign-in", 303)
    scheme = "https" if "https" in request.headers.get("x-forwarded-proto", "") else request.url.scheme
    callback = f"{backend.settings.console_url or f'{scheme}://{request.url.netloc}'}/sign-in/callback"
    return await sign_on.begin(request, config, callback, then)


@router.get("/sign-in/callback")
async def from_provider(request: Request, backend: Connections) -> Response:
    from aw_serve.console import sign_on

    if not (config := backend.users.sign_in):
        return RedirectResponse("/sign-in", 303)
    try:
        user, then = await sign_on.finish(request, config)
    except Problem as problem:
        return _form(request, "/", problem)
    response = _signed_in(request, cookies.cookie_for_member(config.secret, user), then)
    response.delete_cookie(cookies.name_for(request, "flow"), httponly=True)
    return response


@router.post("/sign-in")
async def sign_in(request: Request) -> Response:
    form = visit_of(request).form or {}
    return await _sign_in(request, form.get("token", "").strip(), form.get("next", "/"))


@router.post("/sign-out")
async def sign_out(request: Request) -> Response:
    response = RedirectResponse("/sign-in", 303)
    response.delete_cookie(cookies.name_for(request), httponly=True)
    return response


async def _sign_in(request: Request, token: str, then: str) -> Response:
    try:
        await request.app.state.auth.user_with(token, request, "sign-in")
    except Problem as problem:
        return _form(request, then, problem)
    return _signed_in(request, cookies.make_cookie(token), then)


def _signed_in(request: Request, cookie: str, then: str) -> Response:
    response = RedirectResponse(then if _OWN_PAGE.fullmatch(then) else "/", 303)
    cookies.set_cookie(request, response, cookie)
    return response


def _form(request: Request, then: str, problem: Problem | None = None) -> Response:
    state = request.app.state
    about = {"has_provider": bool(state.backend.users.sign_in), "is_dev": state.link_signs_in}
    return render(
        request,
        "sign_in.html",
        problem.status if problem else 200,
        then=then,
        error=problem and problem.message,
        **about,
    )
