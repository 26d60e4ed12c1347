"""Runs Lua scripts on a keyspace as Redis does: in Lua 5.1, with `redis.call`, `redis.pcall` and `cjson`."""

import json
from collections.abc import Sequence
from itertools import count
from typing import Any

from lupa.lua51 import LuaError, LuaRuntime, lua_type
from pydantic_core import from_json

from aw_ledger.embedded.keyspace import CommandError, Keyspace, Reply


def as_bytes(argument: bytes | str | int | float) -> bytes:
    """An argument of a command, as Redis would get it."""
    if isinstance(argument, bytes):
        return argument
    return argument.encode() if isinstance(argument, str) else b"%.17g" % argument


class Interpreter:
    def __init__(self, keyspace: Keyspace) -> None:
        self.keyspace = keyspace
        self._lua = lua = LuaRuntime(encoding=None, register_eval=False, register_builtins=False)
        lua.globals().redis = lua.table_from({b"call": self._call, b"pcall": self._pcall})
        lua.globals().cjson = lua.table_from({b"decode": self._decode, b"encode": self._encode})
        lua.globals().tonumber = _to_number
        lua.globals().collectgarbage(b"setpause", 400)  # Each collection walks all the compiled scripts.
        self._scripts: dict[str, Any] = {}

    def run(self, source: str, keys: Sequence[bytes], args: Sequence[bytes]) -> Reply:
        """Raises CommandError. As in Redis, what the script wrote before its error stays written."""
        try:
            if source not in self._scripts:
                self._scripts[source] = self._lua.compile(f"local KEYS, ARGV = ... {source}".encode())
            return _reply_of(self._scripts[source](self._lua.table_from(keys), self._lua.table_from(args)))
        except LuaError as error:
            raise CommandError(f"ERR user_script: {error}") from None

    def _call(self, *args: Any) -> Any:
        reply = self.keyspace.execute(*[arg if type(arg) is bytes else as_bytes(arg) for arg in args])
        if isinstance(reply, list):
            return self._lua.table_from([False if item is None else item for item in reply])
        if isinstance(reply, str):
            return self._lua.table_from({b"ok": reply.encode()})
        return False if reply is None else reply

    def _pcall(self, *args: Any) -> Any:
        try:
            return self._call(*args)
        except CommandError as error:
            return self._lua.table_from({b"err": str(error).encode()})

    def _decode(self, text: bytes) -> Any:
        """The scripts are given no JSON null."""
        try:
            return self._to_lua(from_json(text))
        except ValueError:
            raise CommandError("ERR user_script: Expected value but found invalid token") from None

    def _to_lua(self, value: Any) -> Any:
        if isinstance(value, str):
            return value.encode()
        if isinstance(value, list):
            return self._lua.table_from([*map(self._to_lua, value)])
        if isinstance(value, dict):
            return self._lua.table_from({key.encode(): self._to_lua(item) for key, item in value.items()})
        return value

    def _encode(self, value: Any) -> bytes:
        return json.dumps(_from_lua(value)).encode()


def _to_number(value: Any) -> float | None:
    """Lua's own `tonumber` follows the process's locale, which a tool may set to one with a decimal comma."""
    try:
        return float(value) if isinstance(value, bytes | int | float) and value is not False else None
    except ValueError:
        return None


def _items(table: Any) -> list[Any]:
    """A table's items up to its first nil."""
    return [*iter(map(table.__getitem__, count(1)).__next__, None)]


def _from_lua(value: Any) -> Any:
    if lua_type(value) != "table":
        return value.decode() if isinstance(value, bytes) else value
    return [*map(_from_lua, _items(value))] or {key.decode(): _from_lua(item) for key, item in value.items()}


def _reply_of(value: Any) -> Reply:
    if isinstance(value, bytes):
        return value
    if value is None or value is False:
        return None
    return [*map(_reply_of, _items(value))] if lua_type(value) == "table" else int(value)
