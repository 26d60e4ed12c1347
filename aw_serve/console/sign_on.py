"""Single sign-on, by OpenID Connect's code flow with PKCE. Its state is in a cookie, so any console can end it."""

import time
from typing import Any

import httpx2
import structlog
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.starlette_client import OAuth
from fastapi import Request, Response

from aw_serve.console import cookies
from aw_serve.console.discovery import ProviderAway, discover
from aw_serve.console.problems import Problem
from aw_serve.console.users import User
from aw_serve.console.users_format import SignIn

log = structlog.get_logger()
_FLOW_SECONDS, _PROVIDER_SECONDS = 600, 10


async def begin(request: Request, config: SignIn, callback: str, then: str) -> Response:
    """Send the browser to the provider. `then` is the page to come back to."""
    request.scope["session"] = {"then": then}
    response: Response = await (await _client(config)).authorize_redirect(request, callback)
    cookies.set_cookie(
        request, response, cookies.seal(config.secret, "flow", request.session), _FLOW_SECONDS, "flow"
    )
    return response


async def finish(request: Request, config: SignIn) -> tuple[User, str]:
    """The user, and the page that they wanted. Raises Problem."""
    sealed = request.cookies.get(cookies.name_for(request, "flow"), "")
    request.scope["session"], client = (
        cookies.unseal(config.secret, "flow", sealed) or {},
        await _client(config),
    )
    required = {
        "iss": {"essential": True, "value": config.issuer},
        "aud": {"essential": True, "value": config.client_id},
    }
    try:
        token = await client.authorize_access_token(request, claims_options=required)
        claims = dict(token["userinfo"])
        if config.groups_claim not in claims and "userinfo_endpoint" in client.server_metadata:
            more = await client.userinfo(token=token)
            claims |= more if more["sub"] == claims["sub"] else {}
    except (AuthlibBaseError, httpx2.HTTPError, LookupError, ValueError, TypeError) as error:
        log.warning(
            "a sign-on was refused", error=str(getattr(error, "error", "") or type(error).__name__)[:100]
        )
        raise Problem(401, "The sign-on didn't work. Please try again.") from None
    groups = claims.get(config.groups_claim) or []
    groups = [name for name in (groups if isinstance(groups, list) else [groups]) if isinstance(name, str)]
    if not (user := config.member(_names_in(claims), groups, time.time() + cookies.LIFE_SECONDS)):
        raise Problem(403, "You are in no group that may use this console.")
    return user, request.session.get("then", "/")


def _names_in(claims: dict[str, Any]) -> list[str]:
    """The first is the one that decisions bear. `sub` is among them, since the others can be changed."""
    email = claims.get("email") if claims.get("email_verified") not in (False, "false") else None
    names = (email, claims.get("preferred_username"), claims["sub"])
    return [*dict.fromkeys(name[:256] for name in names if isinstance(name, str) and name.strip())]


async def _client(config: SignIn) -> Any:
    try:
        provider = await discover(config.issuer)
    except ProviderAway as error:
        log.error("the sign-on provider can't be used", error=str(error))
        raise Problem(503, "The sign-on provider can't be reached. The console's log says why.") from None
    scopes = [
        "openid",
        "profile",
        "email",
        *(["groups"] if "groups" in provider.get("scopes_supported", ()) else []),
    ]
    options = {"scope": " ".join(scopes), "code_challenge_method": "S256", "timeout": _PROVIDER_SECONDS}
    client = OAuth().register(
        "provider", client_id=config.client_id, client_secret=config.secret, client_kwargs=options
    )
    client.server_metadata.update(provider)
    return client
