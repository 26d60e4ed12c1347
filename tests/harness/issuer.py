"""Publishes keys as an OpenID Connect provider does, and signs tokens with them."""

import time

import jwt
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec, rsa


class Issuer:
    def __init__(self):
        self.keys, self.fetches, self.is_away = {}, 0, False
        self.add_key("first", rsa.generate_private_key(65537, 2048))

    def add_key(self, key_id, key=None):
        self.keys[key_id] = key or ec.generate_private_key(ec.SECP256R1())

    def token(self, key_id="first", **claims):
        claims = {"iss": self.url, "aud": "chat", "sub": "ann", "exp": time.time() + 600} | claims
        claims = {name: value for name, value in claims.items() if value is not None}
        key = self.keys.get(key_id, self.keys["first"])
        return jwt.encode(claims, key, _algorithm(key), {"kid": key_id})

    async def __aenter__(self):
        app = web.Application()
        app.router.add_get("/.well-known/openid-configuration", self._configuration)
        app.router.add_get("/keys", self._key_set)
        app.router.add_post("/token", self._redeem)
        self._runner = web.AppRunner(app)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _configuration(self, _):
        paths = {"jwks_uri": "keys", "authorization_endpoint": "authorize", "token_endpoint": "token"}
        described = {"issuer": self.url, "id_token_signing_alg_values_supported": ["RS256", "ES256"]}
        described |= {name: f"{self.url}/{path}" for name, path in paths.items()}
        return web.json_response(described, status=503 if self.is_away else 200)

    async def _redeem(self, request):
        """The code is the ID token to give for it."""
        code = (await request.post())["code"]
        return web.json_response({"id_token": code, "access_token": "a", "token_type": "Bearer"})

    async def _key_set(self, _):
        self.fetches += 1
        keys = [
            jwt.get_algorithm_by_name(_algorithm(key)).to_jwk(key.public_key(), True) | {"kid": name}
            for name, key in self.keys.items()
        ]
        return web.json_response({"keys": [*keys, {"kty": "oct", "kid": "shared", "k": "a" * 44}]})


def _algorithm(key):
    return "RS256" if isinstance(key, rsa.RSAPrivateKey) else "ES256"
