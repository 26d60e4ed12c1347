"""Reads, reloads and edits the console's users file."""

import asyncio
import fcntl
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from io import BytesIO
from pathlib import Path
from typing import Annotated, Any

import structlog
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML

from aw_runtime.engine.usercode import in_thread
from aw_serve.console.users import Role, User, hash_of
from aw_serve.packs.agent_file import TenantName, parse
from aw_serve.packs.fault import PackFault
from aw_serve.settings import SettingsError

log = structlog.get_logger()
RELOAD_SECONDS = 1
_STRICT = ConfigDict(extra="forbid", strict=True)


class _Entry(BaseModel):
    model_config = _STRICT

    role: Role
    tenants: Annotated[list[TenantName], Field(min_length=1)] = []
    token_sha256: Annotated[str, Field(pattern=r"^[0-9a-fA-F]{64}$")]


class _File(BaseModel):
    model_config = _STRICT

    users: dict[Annotated[str, Field(pattern=r"^[^\p{C}\s]([^\p{C}]{0,126}[^\p{C}\s])?$")], _Entry] | None


class Users:
    """The console's users, by token hash. With a `path`, they come from the last valid version of that file."""

    def __init__(self, path: Path | None, users: Iterable[User] = ()) -> None:
        self._path, self._content = path, b""
        self.fault: str | None = None
        try:
            if path:
                self._content = path.read_bytes()
                users = _read(path, self._content)
        except FileNotFoundError:
            raise SettingsError(
                f"AW_SERVE_CONSOLE_USERS: there is no file {path}; `aw-serve console add-user` makes it"
            ) from None
        except (OSError, PackFault) as error:
            raise SettingsError(f"AW_SERVE_CONSOLE_USERS: {error}") from None
        self.by_hash = {user.token_sha256: user for user in users}

    async def reload(self) -> None:
        if not (path := self._path):
            return
        try:
            if (content := await in_thread(path.read_bytes)) != self._content:
                users = await in_thread(lambda: _read(path, content))
                self._content, self.by_hash = content, {user.token_sha256: user for user in users}
                log.info("read the users file", users=len(users))
            self.fault = None
        except (OSError, PackFault) as error:
            if str(error) != self.fault:
                log.error("the users file was refused, so the last good one stays", error=str(error))
            self.fault = str(error)

    async def keep_reloading(self) -> None:
        while True:
            await asyncio.sleep(RELOAD_SECONDS)
            await self.reload()


def new_token() -> str:
    return f"awc_{secrets.token_hex(32)}"


def add_user(path: Path, name: str, role: Role, tenants: Sequence[str], *, replace: bool) -> str:
    """Add a user and return their token. The file keeps its comments, and is replaced atomically. Raises PackFault."""
    path, token, yaml = path.resolve(), new_token(), YAML()
    yaml.width = 4096
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        content = path.read_bytes() if path.exists() else b""
        old = next((user for user in _read(path, content) if user.name == name), None)
        if old and not replace:
            raise PackFault(
                f"{path} has a user called {name}; add --replace to give them a new role and token"
            )
        tenants = tenants or (old.tenants if old else ())
        text = content.decode("utf-8-sig").replace("\r\n", "\n")
        document = yaml.load(text) or yaml.load(f"{text}\nusers:".lstrip())
        document["users"] = users = document["users"] or {}
        users[name] = {
            "role": role,
            **({"tenants": [*tenants]} if tenants else {}),
            "token_sha256": hash_of(token),
        }
        yaml.dump(document, written := BytesIO())
        _read(path, written.getvalue())
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", delete=False) as draft:
            draft.write(written.getvalue())
        if path.exists():
            shutil.copymode(path, draft.name)
        os.replace(draft.name, path)
    finally:
        os.close(folder)
    return token


def _read(path: Path, content: bytes) -> list[User]:
    """Parse the users file. A file with only comments has no users."""
    lines = content.decode("utf-8-sig", "replace").splitlines()
    if all(line.lstrip()[:1] in ("", "#") for line in lines):
        return []
    try:
        # The file is YAML whatever its extension, since `add-user` writes YAML.
        found = parse(path, content, "`users: {NAME: {role: ROLE, token_sha256: HASH}}`", as_yaml=True)
        entries = _File.model_validate(found).users or {}
    except ValidationError as error:
        raise PackFault(f"{path}: {_explain(error.errors()[-1])}") from None
    users: dict[str, User] = {}
    for name, entry in entries.items():
        user = User(name, entry.role, entry.token_sha256.lower(), tuple(entry.tenants))
        if (other := users.setdefault(user.token_sha256, user)) is not user:
            raise PackFault(f"{path}: {other.name} and {name} have the same token; give each their own")
    return [*users.values()]


def _explain(error: ErrorDetails) -> str:
    """Describe a validation error without quoting the value, which may be a token."""
    where: list[Any] = [str(part)[:128] for part in error["loc"] if part != "[key]"]
    advice = error["msg"].removeprefix("Input ")
    if error["loc"][-1] == "[key]":
        advice = "a name is 1 to 128 printable characters; quote one like a number"
    elif error["type"] == "extra_forbidden":
        advice = (
            f"unknown key; the keys here are {', '.join((_File if len(where) == 1 else _Entry).model_fields)}"
        )
    elif "tenants" in where[2:]:
        advice = "list tenants' names, as in [acme]; or leave the key out, for all"
    elif where[-1] == "token_sha256":
        advice = "it should be 64 hexadecimal digits; `aw-serve console add-user` writes it"
    elif error["type"] in ("model_type", "dict_type"):
        advice = "should be a mapping"
    return f"{'.'.join(where)}: {advice}"
