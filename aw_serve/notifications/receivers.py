"""Reads the file that AW_SERVE_NOTIFY names."""

import os
import re
from base64 import b64decode
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from aw_runtime.engine.faults import keep_secret
from aw_serve.packs.agent_file import TenantName, parse_any
from aw_serve.packs.fault import PackFault
from aw_serve.sessions.names import digest
from aw_serve.settings import SettingsError

Kind = Literal["parked", "ended", "with_human", "said", "dead_letter"]
KINDS: tuple[Kind, ...] = get_args(Kind)


class Receiver(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    url: Annotated[str | None, Field(repr=False)] = None
    url_env: str | None = None
    secret_env: str | None = None
    events: Annotated[list[Kind], Field(min_length=1)] = [*KINDS]
    tenants: Annotated[list[TenantName], Field(min_length=1)] = []
    groups: Annotated[list[str], Field(min_length=1)] = []

    @model_validator(mode="after")
    def _can_be_sent_to(self) -> Self:
        if bool(self.url) == bool(self.url_env):
            raise ValueError("give either `url` or `url_env`")
        for key, name in (("url_env", self.url_env), ("secret_env", self.secret_env)):
            if name and not os.environ.get(name, "").strip():
                raise ValueError(f"`{key}` must name an environment variable that is set")
        if not (urlsplit(self.address).hostname if self.is_webhook else _is_known_to_apprise(self.address)):
            raise ValueError(
                "the URL must start with https://, or be one that Apprise knows, such as slack://..."
            )
        try:
            if self.secret_env and not (self.is_webhook and self.secret):
                raise ValueError
        except ValueError:
            raise ValueError(
                "`secret_env` is for an https URL, and its variable holds base64, after any `whsec_`"
            ) from None
        return self

    @property
    def address(self) -> str:
        return keep_secret((self.url or os.environ[self.url_env or ""]).strip())

    @property
    def is_webhook(self) -> bool:
        return urlsplit(self.address).scheme in ("http", "https")

    @property
    def secret(self) -> bytes:
        text = os.environ[self.secret_env].strip().removeprefix("whsec_") if self.secret_env else ""
        return b64decode(text + "=" * (-len(text) % 4), validate=True)

    @property
    def name(self) -> str:
        """Names the receiver's queue, and stands for it in the log. A URL may hold a token."""
        parts = urlsplit(self.address)
        kind = re.sub(r"[^\w.-]", "", parts.hostname or "") if self.is_webhook else parts.scheme
        return self.url_env or f"{kind}-{digest(f'{self.address} {self.secret_env}', 3)}"

    def wants(self, kind: str, tenant: str, groups: Collection[str]) -> bool:
        """`groups` are those that a park asks."""
        is_for_its_groups = kind != "parked" or not self.groups or bool({*self.groups} & {*groups})
        return kind in self.events and (not self.tenants or tenant in self.tenants) and is_for_its_groups


def read_receivers(path: Path | None) -> list[Receiver]:
    """Raises SettingsError."""
    try:
        found = parse_any(path, path.read_bytes()) if path else None
        return TypeAdapter(list[Receiver]).validate_python(found or [])
    except (OSError, PackFault) as error:
        raise SettingsError(f"AW_SERVE_NOTIFY: {error}") from None
    except ValidationError as error:
        first = error.errors()[0]
        advice = first["msg"].removeprefix("Input ").removeprefix("Value error, ")
        if not first["loc"]:
            raise SettingsError(
                f"AW_SERVE_NOTIFY: {path}: write a list, as in `- url: https://...`"
            ) from None
        if first["type"] == "extra_forbidden":
            advice = f"unknown key; the keys here are {', '.join(Receiver.model_fields)}"
        where = "".join(f", {str(part)[:64]}" for part in first["loc"][1:2])
        raise SettingsError(
            f"AW_SERVE_NOTIFY: {path}: receiver {int(first['loc'][0]) + 1}{where}: {advice}"
        ) from None


def _is_known_to_apprise(url: str) -> bool:
    from aw_serve.notifications.sending import apprise_for

    return bool(apprise_for(url))
