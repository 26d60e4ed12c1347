"""Signing in and out."""

import re
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse

from aw_serve.console import cookies
from aw_serve.console.auth import visit_of
from aw_serve.console.pages.render import render
from aw_serve.console.problems import Problem

router = APIRouter()
_OWN_PAGE = re.compile(r"/(inbox|runs|overview|playground)([/?][!-~]*)?")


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
    return render(request, "sign_in.html", then=then, error="")


@router.post("/sign-in")
async def sign_in(request: Request) -> Response:
    form = visit_of(request).form or {}
    return await _sign_in(request, form.get("token", "").strip(), form.get("next", "/"))


@router.post("/sign-out")
async def sign_out() -> Response:
    response = RedirectResponse("/sign-in", 303)
    response.delete_cookie(cookies.NAME, httponly=True)
    return response


async def _sign_in(request: Request, token: str, then: str) -> Response:
    try:
        await request.app.state.auth.user_with(token, request, "sign-in")
    except Problem as problem:
        return render(request, "sign_in.html", problem.status, then=then, error=problem.message)
    response = RedirectResponse(then if _OWN_PAGE.fullmatch(then) else "/", 303)
    https = request.scope["scheme"] == "https" or "https" in request.headers.get("x-forwarded-proto", "")
    # With SameSite=Strict, a link from a chat or an email would always ask for the token again.
    response.set_cookie(
        cookies.NAME,
        cookies.make_cookie(token),
        cookies.LIFE_SECONDS,
        secure=https,
        httponly=True,
        samesite="lax",
    )
    return response
