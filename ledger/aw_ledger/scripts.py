"""Runs the scripts in `lua/`, and plain commands, on whichever Redis has the key.

A script is put together from the constants, `lib/prelude.lua`, the files of `lib/` that its `uses:` line names,
and its own text.
"""

import hashlib
import re
from collections.abc import Awaitable, Mapping
from functools import cache
from importlib.resources import files
from typing import Any

from pydantic_core import to_json

from aw_ledger.errors import JournalGap, LaterFormat, LeaseLost
from aw_ledger.limits import DAY, MAX_INLINE, Lifetimes, lua_constants
from aw_ledger.packing import expand, references_in, with_parts
from aw_ledger.transport.access import RedisAccess
from aw_ledger.transport.cluster import ClusterLink
from aw_ledger.transport.link import Link, ServerLink
from aw_ledger.transport.node import Traffic
from aw_ledger.transport.sentinel import SentinelLink

Fields = dict[str, Any]
"""A script's answer. Text is bytes, true is 1, and what is false is left out."""


@cache
def sources() -> dict[str, str]:
    """Each script by its name, with all but the constants."""
    folder, found = files("aw_ledger") / "lua", {}
    for file in (file for file in folder.iterdir() if file.is_file()):
        uses = re.search(r"^-- uses: (.*)", text := file.read_text(), re.MULTILINE)
        libraries = ("prelude", *(uses[1].split() if uses else ()))
        parts = [(folder / "lib" / f"{name}.lua").read_text() for name in libraries]
        found[file.name.removesuffix(".lua")] = "\n".join([*parts, text])
    return found


def fields_of(flat: list[Any]) -> Fields:
    return dict(zip(map(bytes.decode, flat[::2]), flat[1::2], strict=True))


def text_of(stored: bytes | None) -> str:
    return (stored or b"").decode(errors="replace")


def _link(access: RedisAccess | None, scripts: Mapping[str, str]) -> Link:
    if access is None:
        from aw_ledger.transport.embedded import EmbeddedLink  # Only this needs a Lua interpreter.

        return EmbeddedLink(scripts)
    return (ClusterLink if access.cluster else SentinelLink if access.sentinels else ServerLink)(
        access, scripts
    )


class Scripts:
    """With no `access`, they run on the embedded Redis."""

    def __init__(self, access: RedisAccess | None, lifetimes: Lifetimes, prefix: str) -> None:
        self.prefix, constants = prefix, lua_constants(lifetimes)
        whole = {name: constants + source for name, source in sources().items()}
        self._digests = {
            name: hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest()
            for name, text in whole.items()
        }
        self.link = _link(access, {self._digests[name]: text for name, text in whole.items()})
        self.replicates = bool(access and access.has_replicas)
        """Whether a call can be made to wait until Redis has replicated it."""
        self.has_shards = bool(access and access.cluster)

    def key(self, owner: str, *parts: str) -> str:
        """An owner's keys share a hash tag, and so a node of a cluster."""
        return ":".join((self.prefix, f"{{{owner}}}", *parts))

    async def run(
        self,
        name: str,
        keys: Mapping[str, str],
        /,
        traffic: Traffic = "small",
        reply_bytes: int = 0,
        **args: Any,
    ) -> Fields:
        """The script gets `keys` and `args` by name. An argument that is None is left out."""
        small: dict[str, Any] = {"key_names": [*keys]}
        large: list[str | bytes] = []
        for argument, value in args.items():
            if isinstance(value, bytes):
                large += argument, value
            elif value is not None:
                small[argument] = value
        command = ("EVALSHA", self._digests[name], len(keys), *keys.values(), to_json(small), *large)
        answer = fields_of(await self.link.call(next(iter(keys.values())), command, traffic, reply_bytes))
        match answer.get("error"):
            case b"lost":
                raise LeaseLost
            case b"gap":
                raise JournalGap
            case b"later":
                raise LaterFormat("a later release has written this session")
        return answer

    def command(self, name: str, key: str, *args: str | int, reply_bytes: int = 0) -> Awaitable[Any]:
        return self.link.call(key, (name, key, *args), self.traffic(reply_bytes), reply_bytes)

    async def records(self, session: str, kind: str) -> list[str]:
        """The names of the session's journals, results or attachments."""
        answer = await self.run("records", {"records": self.key(session, "records")}, kind=kind)
        return [*map(text_of, answer["names"])]

    async def unpack(self, session: str, stored: bytes) -> bytes:
        """A journal of the session, as it was written."""
        if not (digests := references_in(journal := expand(stored))):
            return journal
        parts = await self.command("HMGET", self.key(session, "shared"), *digests)
        return with_parts(journal, dict(zip(digests, parts, strict=True)))

    async def scan(self, node_of: str, pattern: str) -> list[str]:
        """The keys that match, on the node that has the key `node_of`."""
        cursor, found = b"", set[bytes]()
        while cursor != b"0":
            command = ("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 5000)
            cursor, names = await self.link.call(node_of, command, "large", 0)
            found.update(names)
        return sorted(map(text_of, found))

    async def owners(self, pattern: str) -> list[str]:
        """The owners of the keys that match, on every master."""
        names = [
            name for tag in await self.link.hash_tags() for name in await self.scan(self.key(tag), pattern)
        ]
        return sorted({name.partition("{")[2].partition("}")[0] for name in names})

    def traffic(self, size: int = 0, *, replicate: bool = False) -> Traffic:
        return "replicated" if replicate and self.replicates else "large" if size > MAX_INLINE else "small"

    def healthy_ms(self, key: str) -> int:
        """For how long the key's master has served this replica without fail."""
        return int(min(self.link.healthy_for(key), DAY) * 1000)
