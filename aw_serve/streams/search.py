"""Finds the messages that a session or a user has in the streams."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import Literal, NamedTuple

from pydantic_core import from_json

from aw_bridge.connection.socket import Socket
from aw_bridge.jetstream import dead_letters
from aw_bridge.jetstream.api import Json, find
from aw_bridge.jetstream.index import StreamIndex
from aw_bridge.jetstream.stored import StoredMessage
from aw_bridge.jetstream.topology import Topology
from aw_bridge.protocol.requests import OWNER, read_request
from aw_bridge.protocol.sessions import session_tag
from aw_runtime.core.keys import user_of
from aw_serve.record.values import Scope
from aw_serve.sessions.names import tag_of

Kind = Literal["dead_letters", "results", "audit"]


class Owner(NamedTuple):
    """Whose a message is, as far as it says. Those that an earlier release stored name no user."""

    session: str = ""
    user: str = ""
    run_id: str = ""


def _of_letter(message: StoredMessage) -> Owner:
    letter = (dead := dead_letters.decode(message)).letter
    user = letter.user or user_of(dead.tenant, dead.env, read_request(dead.frame).input)
    return Owner(
        letter.session or session_tag(dead.tenant, dead.env, dead.session_id), user or "", letter.run_id
    )


def _of_result(message: StoredMessage) -> Owner:
    session, _, user = message.frame.headers.get(OWNER.lower(), b"").decode().partition("/")
    run_id = ((response := from_json(message.frame.body))["output"] or {}).get("run_id") or ""
    if not run_id and (response["ok"] or response["error"]["code"] == "cancelled"):
        return Owner()  # It only says that something was done, or erased.
    return Owner(session or tag_of(run_id), user, run_id)


def _of_audit_record(message: StoredMessage) -> Owner:
    record = from_json(message.frame.body)
    return Owner(tag_of(record["run_id"]), record.get("user", ""), record["run_id"])


_OWNERS: dict[Kind, Callable[[StoredMessage], Owner]] = {
    "dead_letters": _of_letter,
    "results": _of_result,
    "audit": _of_audit_record,
}


def _owner_of(kind: Kind, message: StoredMessage) -> Owner:
    with suppress(ValueError, LookupError, TypeError, AttributeError):  # Anyone may have published there.
        return _OWNERS[kind](message)
    return Owner()


def _keys_of(kind: Kind, message: StoredMessage) -> tuple[str, str]:
    return _owner_of(kind, message)[:2]


class StreamSearch:
    def __init__(self, topology: Topology) -> None:
        names: dict[Kind, str | None] = {
            "dead_letters": topology.dead if topology.jetstream else None,
            "results": topology.results,
            "audit": topology.audit,
        }
        self.streams = {kind: name for kind, name in names.items() if name}
        self._indexes = {kind: StreamIndex(partial(_keys_of, kind)) for kind in self.streams}

    async def info(self, socket: Socket, kind: Kind) -> Json | None:
        return await find(socket, f"STREAM.INFO.{self.streams[kind]}")

    async def find(
        self, socket: Socket, kind: Kind, scope: Scope
    ) -> AsyncGenerator[tuple[StoredMessage, Owner]]:
        """Yield the user's messages, and all those of the scope's sessions, shared ones too. Raises Unavailable."""
        keys = {*scope.whole, *scope.shared, scope.user} - {""}
        if stream := await self.info(socket, kind):
            async with aclosing(self._indexes[kind].find(socket, stream, keys)) as messages:
                async for message in messages:
                    yield message, _owner_of(kind, message)
