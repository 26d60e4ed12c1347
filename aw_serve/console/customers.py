"""Checks the JWT with which a customer's browser calls the API."""

import asyncio
import time
from contextlib import suppress
from typing import Any

import jwt
import structlog

from aw_runtime.core.keys import user_of
from aw_serve.console.discovery import ProviderAway, discover, fetch_json
from aw_serve.console.problems import Problem
from aw_serve.console.users import Customer, User
from aw_serve.console.users_format import Issuer

log = structlog.get_logger()
KEYS_SECONDS = 600
"""After this long the keys are fetched again, so that one which was withdrawn stops working."""
FETCHES_AT_ONCE, SECONDS_PER_FETCH = 3, 10
"""However many tokens name an unknown key, the keys are fetched no more often than this."""
_MAX_SUBJECT = 1024


class KeySet:
    """An issuer's public keys. The last ones stay in use while the issuer is away."""

    def __init__(self, issuer: str) -> None:
        self._issuer, self._lock = issuer, asyncio.Lock()
        self._keys: list[jwt.PyJWK] | None = None
        self._fetched_at = self._rested_at = -float("inf")

    async def find(self, key_id: str | None) -> list[jwt.PyJWK]:
        is_old = time.monotonic() > self._fetched_at + KEYS_SECONDS
        if not self._with_id(key_id) or (is_old and not self._lock.locked()):
            asked_at = time.monotonic()
            async with self._lock:
                if self._fetched_at < asked_at and self._may_fetch():
                    await self._fetch()
        if self._keys is None:
            raise Problem(503, "The keys of the token's issuer can't be fetched. The console's log says why.")
        return self._with_id(key_id)

    def _with_id(self, key_id: str | None) -> list[jwt.PyJWK]:
        return [key for key in self._keys or () if key_id in (None, key.key_id)]

    def _may_fetch(self) -> bool:
        rested_at = max(self._rested_at, now := time.monotonic()) + SECONDS_PER_FETCH
        if allowed := rested_at <= now + FETCHES_AT_ONCE * SECONDS_PER_FETCH:
            self._rested_at = rested_at
        return allowed

    async def _fetch(self) -> None:
        try:
            found = jwt.PyJWKSet.from_dict(await fetch_json((await discover(self._issuer))["jwks_uri"]))
        except (ProviderAway, jwt.PyJWTError) as error:
            log.error("an issuer's keys can't be fetched", issuer=self._issuer, error=str(error))
            return
        # Anyone can read the set, so a shared secret in it proves nothing.
        self._keys = [
            key for key in found.keys if key.key_type != "oct" and key.public_key_use in (None, "sig")
        ]
        self._fetched_at = time.monotonic()


class Tokens:
    def __init__(self) -> None:
        self._key_sets: dict[str, KeySet] = {}

    async def customer_with(self, token: str, issuers: list[Issuer]) -> User:
        fault = "its issuer or audience isn't known"
        with suppress(jwt.PyJWTError):
            claims = jwt.decode(token, options={"verify_signature": False})
            for issuer in (issuer for issuer in issuers if _may_be_from(issuer, claims)):
                try:
                    return _customer(
                        issuer, await self.claims_in(token, issuer.issuer, issuer.audience, issuer.secret)
                    )
                except jwt.PyJWTError as error:
                    fault = str(error)[:200].rstrip(".")
        raise Problem(401, f"That token was refused: {fault}.")

    async def claims_in(
        self, token: str, issuer: str | None, audience: str, secret: str | None = None
    ) -> dict[str, Any]:
        """Raises PyJWTError. The key says which algorithm is right, and never the token."""
        if secret or not issuer:
            keys: list[tuple[Any, str]] = [(secret, "HS256")]
        else:
            key_set = self._key_sets.setdefault(issuer, KeySet(issuer))
            keys = [
                (key.key, key.algorithm_name)
                for key in await key_set.find(jwt.get_unverified_header(token).get("kid"))
            ]
        fault: jwt.PyJWTError = jwt.InvalidKeyError("its key isn't known")
        for key, algorithm in keys:
            try:
                # An issuer's clock may be a little ahead, and `iat` protects nothing.
                return jwt.decode(
                    token,
                    key,
                    [algorithm],
                    {"require": ["exp", "sub"], "verify_iat": False},
                    audience=audience,
                    issuer=issuer,
                )
            except (jwt.InvalidSignatureError, jwt.InvalidAlgorithmError) as error:
                fault = error
        raise fault


def _may_be_from(issuer: Issuer, claims: dict[str, Any]) -> bool:
    audiences = audience if isinstance(audience := claims.get("aud"), list) else [audience]
    return issuer.issuer in (None, claims.get("iss")) and issuer.audience in audiences


def _customer(issuer: Issuer, claims: dict[str, Any]) -> User:
    user_id = claims["sub"]
    if not (user_id.isprintable() and 0 < len(user_id) <= _MAX_SUBJECT):
        raise jwt.InvalidTokenError(f"`sub` must be 1 to {_MAX_SUBJECT} printable characters")
    digest = user_of(issuer.tenant, issuer.env, {"user_id": user_id}) or ""
    customer = Customer(user_id, digest, issuer.env, tuple(issuer.agents), issuer.requests_per_minute)
    return User(f"customer {digest}", "customer", "", (issuer.tenant,), customer, float(claims["exp"]))
