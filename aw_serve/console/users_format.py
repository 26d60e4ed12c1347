"""What the console's users file may hold, and how its faults are described."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self, get_args
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import ErrorDetails

from aw_serve.console.discovery import is_safe_address
from aw_serve.console.users import Role, User
from aw_serve.packs.agent_file import TenantName, parse
from aw_serve.packs.fault import PackFault

_SHORTEST_SECRET = 16


def _issuer(url: str) -> str:
    if not is_safe_address(url):
        raise ValueError("its keys are fetched from there, so it must start with https://")
    return url


def _origin(url: str) -> str:
    """As a browser sends it: in lower case, with no slash at the end and no default port."""
    parts = urlsplit(url.lower())
    if not (parts.scheme and parts.hostname) or parts.path.strip("/") or parts.query or "*" in url:
        raise ValueError("write each origin as https://shop.example, with no path or wildcard")
    return f"{parts.scheme}://{parts.netloc.removesuffix({'http': ':80', 'https': ':443'}.get(parts.scheme, ''))}"


def _is_set(name: str, info: ValidationInfo) -> str:
    if info.context and len(os.environ.get(name, "").strip()) < _SHORTEST_SECRET:
        raise ValueError(
            f"name an environment variable that holds a secret of at least {_SHORTEST_SECRET} characters"
        )
    return name


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Access(_Strict):
    role: Role
    tenants: Annotated[list[TenantName], Field(min_length=1)] = []


class _Entry(Access):
    groups: list[Annotated[str, Field(min_length=1)]] = []
    token_sha256: Annotated[str, Field(pattern=r"^[0-9a-fA-F]{64}$")]


class Issuer(_Strict):
    """Who may give customers their tokens, and what those customers may do."""

    issuer: str | None = None
    secret_env: Annotated[str, AfterValidator(_is_set)] | None = None
    audience: Annotated[str, Field(min_length=1)]
    tenant: TenantName = "default"
    env: TenantName = "default"
    agents: Annotated[list[str], Field(min_length=1)]
    origins: list[Annotated[str, AfterValidator(_origin)]] = []
    requests_per_minute: Annotated[int, Field(ge=1, le=10**6)] = 20

    @model_validator(mode="after")
    def _has_keys(self) -> Self:
        if not (self.secret_env or self.issuer):
            raise ValueError("give `issuer`, or `secret_env` for HS256")
        if self.issuer and not self.secret_env:
            _issuer(self.issuer)
        return self

    @property
    def secret(self) -> str | None:
        return self.secret_env and os.environ[self.secret_env].strip()


class SignIn(_Strict):
    """The OpenID Connect provider through which staff sign on, and what its groups may do."""

    issuer: Annotated[str, AfterValidator(_issuer)]
    client_id: str
    client_secret_env: Annotated[str, AfterValidator(_is_set)]
    groups_claim: str = "groups"
    groups: Annotated[dict[str, Access], Field(min_length=1)]

    @property
    def secret(self) -> str:
        return os.environ[self.client_secret_env].strip()

    def member(self, names: Sequence[str], groups: Sequence[str], expires: float) -> User | None:
        """The user has their highest role, for the tenants of the groups that give it. None if no group is listed."""
        if not (own := {name: self.groups[name] for name in groups if name in self.groups}):
            return None
        role = max((access.role for access in own.values()), key=get_args(Role).index)
        lists = [access.tenants for access in own.values() if access.role == role]
        tenants = tuple(sorted({tenant for each in lists for tenant in each})) if all(lists) else ()
        memberships = tuple((name, tuple(access.tenants)) for name, access in own.items())
        return User(names[0], role, "", tenants, None, expires, memberships, tuple(names[1:]))


class UsersFile(_Strict):
    users: dict[Annotated[str, Field(pattern=r"^[^\p{C}\s]([^\p{C}]{0,126}[^\p{C}\s])?$")], _Entry] | None = (
        None
    )
    customers: list[Issuer] | None = None
    sign_in: SignIn | None = None

    @property
    def staff(self) -> list[User]:
        entries = (self.users or {}).items()
        return [
            User(
                name,
                entry.role,
                entry.token_sha256.lower(),
                tuple(entry.tenants),
                groups=tuple((group, ()) for group in entry.groups),
            )
            for name, entry in entries
        ]


_HOLDERS: dict[str, type[_Strict]] = {"users": _Entry, "customers": Issuer, "sign_in": SignIn}


def read_users(path: Path, content: bytes, *, needs_secrets: bool = True) -> UsersFile:
    """Raises PackFault. A file with only comments has no users."""
    lines = content.decode("utf-8-sig", "replace").splitlines()
    if all(line.lstrip()[:1] in ("", "#") for line in lines):
        return UsersFile()
    try:
        # The file is YAML whatever its extension, since `add-user` writes YAML.
        found = UsersFile.model_validate(
            parse(path, content, "`users: {NAME: {role: ROLE, token_sha256: HASH}}`", as_yaml=True),
            context=needs_secrets,
        )
    except ValidationError as error:
        raise PackFault(f"{path}: {_explain(error.errors()[-1])}") from None
    names: dict[str, str] = {}
    for user in found.staff:
        if (other := names.setdefault(user.token_sha256, user.name)) != user.name:
            raise PackFault(f"{path}: {other} and {user.name} have the same token; give each their own")
    return found


def _explain(error: ErrorDetails) -> str:
    """Describe a validation error without quoting the value, which may be a token."""
    where: list[Any] = [str(part)[:128] for part in error["loc"] if part != "[key]"]
    advice = error["msg"].removeprefix("Input ").removeprefix("Value error, ")
    if error["loc"][-1] == "[key]":
        advice = "a name is 1 to 128 printable characters; quote one like a number"
    elif error["type"] == "extra_forbidden":
        holder: type[_Strict] = (
            UsersFile if len(where) == 1 else Access if len(where) == 4 else _HOLDERS[where[0]]
        )
        advice = f"unknown key; the keys here are {', '.join(holder.model_fields)}"
    elif "tenants" in where[2:]:
        advice = "list tenants' names, as in [acme]; or leave the key out, for all"
    elif where[-1] == "token_sha256":
        advice = "it should be 64 hexadecimal digits; `aw-serve console add-user` writes it"
    elif error["type"] in ("model_type", "dict_type"):
        advice = "should be a mapping"
    return f"{'.'.join(where)}: {advice}"
