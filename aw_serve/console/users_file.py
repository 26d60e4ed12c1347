"""Reads, reloads and edits the console's users file."""

import asyncio
import fcntl
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterable, Sequence
from io import BytesIO
from pathlib import Path

import structlog
from ruamel.yaml import YAML

from aw_runtime.engine.usercode import in_thread
from aw_serve.console.users import Role, User, hash_of
from aw_serve.console.users_format import UsersFile, read_users
from aw_serve.packs.fault import PackFault
from aw_serve.settings import SettingsError

log = structlog.get_logger()
RELOAD_SECONDS = 1


class Users:
    """The console's users, by token hash, and the issuers of customers' tokens.

    They come from the last valid version of the file at `path`. The `own` users are there whatever it says.
    """

    def __init__(self, path: Path | None, own: Iterable[User] = ()) -> None:
        self._path, self._content, self._own = path, b"", [*own]
        self.fault: str | None = None
        try:
            self._content = path.read_bytes() if path else b""
            self._take(read_users(path, self._content) if path else UsersFile())
        except FileNotFoundError:
            raise SettingsError(
                f"AW_SERVE_CONSOLE_USERS: there is no file {path}; `aw-serve console add-user` makes it"
            ) from None
        except (OSError, PackFault) as error:
            raise SettingsError(f"AW_SERVE_CONSOLE_USERS: {error}") from None

    def _take(self, file: UsersFile) -> None:
        self.by_hash = {user.token_sha256: user for user in (*file.staff, *self._own)}
        self.issuers, self.sign_in = file.customers or [], file.sign_in

    def still_has(self, user: User) -> bool:
        """Whether a user who was let in a while ago, as for a stream, would be let in now."""
        if user.customer:
            return time.time() < user.expires and any(user.sees(issuer.tenant) for issuer in self.issuers)
        if not user.token_sha256:
            groups = [name for name, _ in user.groups]
            return time.time() < user.expires and bool(
                self.sign_in and self.sign_in.member(user.names, groups, user.expires) == user
            )
        return self.by_hash.get(user.token_sha256) == user

    async def reload(self) -> None:
        if not (path := self._path):
            return
        try:
            if (content := await in_thread(path.read_bytes)) != self._content:
                self._take(await in_thread(lambda: read_users(path, content)))
                self._content = content
                log.info("read the users file", users=len(self.by_hash))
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


def add_user(
    path: Path, name: str, role: Role, tenants: Sequence[str], groups: Sequence[str] = (), *, replace: bool
) -> str:
    """Add a user and return their token. The file keeps its comments, and is replaced atomically. Raises PackFault."""
    path, token, yaml = path.resolve(), new_token(), YAML()
    yaml.width = 4096
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        content = path.read_bytes() if path.exists() else b""
        old = next(
            (user for user in read_users(path, content, needs_secrets=False).staff if user.name == name), None
        )
        if old and not replace:
            raise PackFault(
                f"{path} has a user called {name}; add --replace to give them a new role and token"
            )
        tenants = tenants or (old.tenants if old else ())
        groups = groups or ([name for name, _ in old.groups] if old else ())
        text = content.decode("utf-8-sig").replace("\r\n", "\n")
        document = yaml.load(text) or yaml.load(f"{text}\nusers:".lstrip())
        document["users"] = users = document.get("users") or {}
        users[name] = {
            "role": role,
            **({"tenants": [*tenants]} if tenants else {}),
            **({"groups": [*groups]} if groups else {}),
            "token_sha256": hash_of(token),
        }
        yaml.dump(document, written := BytesIO())
        read_users(path, written.getvalue(), needs_secrets=False)
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", delete=False) as draft:
            draft.write(written.getvalue())
        if path.exists():
            shutil.copymode(path, draft.name)
        os.replace(draft.name, path)
    finally:
        os.close(folder)
    return token
