"""Gives each tenant its own API key, from a file that is read for each call."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import quote

from aw_runtime.core.messages import BadCredentials, ModelAnswer, ModelRequest
from aw_runtime.core.spec import Llm
from aw_runtime.engine.breaker import Breaker
from aw_runtime.engine.faults import keep_secret
from aw_runtime.engine.usercode import in_thread
from aw_runtime.providers.access import NO_KEY
from aw_runtime.providers.provider_model import ProviderModel
from aw_runtime.providers.registry import open_model, open_warm_model

MAX_IDLE, IDLE_SECONDS = 256, 600
_MAX_KEY_BYTES = 16 * 1024
NO_FOLDER = (
    "llm.credential_ref: AW_SERVE_CREDENTIALS_DIR is not set, so every tenant has the environment's key"
)


def read_key(folder: Path, tenant: str, ref: str) -> str:
    """Read the tenant's key, or the shared key if the tenant has no file.

    Raises BadCredentials. A tenant whose own file is unusable never falls back to the shared key.
    """
    name = quote(ref, safe=" @+=,")
    has_folder = tenant and not tenant.startswith(".") and Path(tenant).name == tenant
    for path in [*[folder / tenant / name] * bool(has_folder), folder / name]:
        try:
            with path.open("rb") as file:
                key = file.read(_MAX_KEY_BYTES).decode("utf-8-sig", "replace").strip()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            if path.is_symlink() and not path.exists():
                raise BadCredentials(f"the key {path} is a link to nothing") from None
            continue
        except OSError as error:
            raise BadCredentials(f"the key {path} can't be read ({error.strerror})") from None
        if not (key and key.isascii() and key.isprintable() and " " not in key):
            raise BadCredentials(f"the file {path} must hold a key and nothing else, in UTF-8")
        return keep_secret(key)
    raise BadCredentials(f"llm.credential_ref needs the file {tenant}/{name} or {name} in {folder}")


@dataclass(slots=True)
class _Client:
    model: ProviderModel
    calls: int = 0
    used_at: float = 0


class KeyedModels:
    """A model with one client for each key in use. With `warm`, create it in a thread that has no event loop."""

    def __init__(self, llm: Llm, first: Llm, folder: Path, *, warm: bool = False) -> None:
        self._open = partial(open_model, llm, first, None)
        self._key_of = partial(read_key, folder, ref=llm.credential_ref or "")
        # This keyless client is opened only so that mistakes in `llm` are raised now.
        self._clients = {"": _Client((open_warm_model if warm else open_model)(llm, first, key=NO_KEY))}
        self._opening = asyncio.Lock()

    def of_tenant(self, tenant: str) -> "_TenantModel":
        return _TenantModel(self, tenant)

    async def complete(
        self, request: ModelRequest, on_text: Callable[[str], None] | None, tenant: str = "default"
    ) -> ModelAnswer:
        client = await self._client(self._key_of(tenant))
        try:
            return await client.model.complete(request, on_text)
        finally:
            client.calls, client.used_at = client.calls - 1, time.monotonic()

    def breaker_of(self, tenant: str) -> Breaker | None:
        try:
            client = self._clients.get(self._key_of(tenant))
        except BadCredentials:
            return None
        return client.model.breaker if client else None

    async def aclose(self) -> None:
        while self._clients:
            await self._clients.popitem()[1].model.aclose()

    async def _client(self, key: str) -> _Client:
        if key not in self._clients:
            async with self._opening:
                await self._close_idle()
                if key not in self._clients:
                    self._clients[key] = _Client(await in_thread(partial(self._open, key)))
        self._clients[key].calls += 1
        return self._clients[key]

    async def _close_idle(self) -> None:
        """Close clients that are long unused or too many, such as those whose keys have been replaced."""
        idle = sorted((client.used_at, key) for key, client in self._clients.items() if not client.calls)
        for place, (used_at, key) in enumerate(idle):
            spare = used_at < time.monotonic() - IDLE_SECONDS or len(idle) - place > MAX_IDLE
            if spare and key in self._clients and not self._clients[key].calls:
                await self._clients.pop(key).model.aclose()


@dataclass(frozen=True, slots=True)
class _TenantModel:
    models: KeyedModels
    tenant: str

    @property
    def breaker(self) -> Breaker | None:
        return self.models.breaker_of(self.tenant)

    async def complete(self, request: ModelRequest, on_text: Callable[[str], None] | None) -> ModelAnswer:
        return await self.models.complete(request, on_text, self.tenant)
