"""Dead letters. Each is a line of JSON, then the request's header block and body, byte for byte but for wait tokens."""

import json
import re
from base64 import b64decode
from collections.abc import AsyncGenerator
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

from aw_bridge.connection.errors import NoResponders
from aw_bridge.connection.socket import Socket
from aw_bridge.jetstream.api import ApiError, Json, api, checked, find
from aw_bridge.jetstream.topology import WEEK, Topology, ensure_stream
from aw_bridge.protocol.frames import Frame, head_of
from aw_bridge.protocol.requests import Request

FORMAT = 1
_WAIT_TOKEN = re.compile(rb"awt_[\w-]{41,}")
Reason = Literal[
    "invalid_request",
    "expired",
    "crashed",
    "unreadable",
    "agent_missing",
    "uncommitted",
    "result_refused",
    "exhausted",
    "in_doubt",
]


@dataclass(slots=True)
class Letter:
    """Why a request becomes a dead letter. `wrote` says that its run began a write, or may have."""

    reason: Reason
    detail: str
    run_id: str = ""
    wrote: bool = False
    session_id: str = ""
    """Default: the request's."""
    private: bool = False
    """Its run redacts, whatever this replica's agents do."""
    redacted: bool = False
    """The request isn't as it was sent."""


@dataclass(frozen=True, slots=True)
class DeadLetter:
    number: int
    time: datetime
    letter: Letter
    tenant: str
    env: str
    session_id: str
    frame: Frame
    cut: bool
    """The request was too large to keep whole."""


async def ensure_dead_letters(socket: Socket, topology: Topology) -> None:
    limits = {"max_age": WEEK, "max_msgs": 100_000, "max_bytes": 128 * 2**20}
    await ensure_stream(socket, topology, topology.dead, subjects=[f"{topology.dead}.*"], **limits)


async def store(
    socket: Socket, topology: Topology, letter: Letter, request: Request, frame: Frame, position: str
) -> None:
    frame = replace(frame, body=_WAIT_TOKEN.sub(b"awt_***", frame.body))
    summary = {
        "format": FORMAT,
        "reason": letter.reason,
        "detail": letter.detail,
        "run_id": letter.run_id,
        "wrote": letter.wrote,
        "tenant": request.tenant,
        "env": request.env,
        "session_id": letter.session_id or request.session_id,
        "subject": frame.subject.decode(errors="replace"),
        "head_bytes": len(frame.head),
        # A release that doesn't know `redacted` then takes it to be cut, and won't send it again.
        "body_bytes": len(frame.body) + letter.redacted,
        **({"redacted": True} if letter.redacted else {}),
    }
    head = head_of([(b"Nats-Msg-Id", position.encode())])
    line, subject = json.dumps(summary).encode() + b"\n", f"{topology.dead}.{letter.reason}".encode()

    async def publish(limit: int) -> None:
        room = max(0, limit - len(head) - len(line))
        await checked(socket, subject, line + (frame.head + frame.body)[:room], head)

    try:
        await publish(socket.max_payload)
    except NoResponders:
        await ensure_dead_letters(socket, topology)
        await publish(socket.max_payload)
    except ApiError as error:
        if not error.too_large:
            raise
        await publish((await api(socket, f"STREAM.INFO.{topology.dead}"))["config"]["max_msg_size"])


def decode(message: Json) -> DeadLetter:
    line, _, request = b64decode(message["data"]).partition(b"\n")
    summary = json.loads(line)
    split, redacted = summary["head_bytes"], summary.get("redacted", False)
    return DeadLetter(
        number=message["seq"],
        time=datetime.fromisoformat(message["time"]),
        letter=Letter(
            summary["reason"], summary["detail"], summary["run_id"], summary["wrote"], redacted=redacted
        ),
        tenant=summary["tenant"],
        env=summary["env"],
        session_id=summary["session_id"],
        frame=Frame(summary["subject"].encode(), b"", request[:split], request[split:]),
        cut=len(request) < split + summary["body_bytes"] - redacted,
    )


class DeadLetters:
    """For operators."""

    def __init__(self, socket: Socket, topology: Topology) -> None:
        self._socket, self._stream = socket, topology.dead

    async def exist(self) -> bool:
        return bool(await find(self._socket, f"STREAM.INFO.{self._stream}"))

    async def counts(self) -> dict[str, int]:
        info = await find(self._socket, f"STREAM.INFO.{self._stream}", {"subjects_filter": ">"})
        subjects = info["state"].get("subjects", {}) if info else {}
        return {subject.rpartition(".")[2]: count for subject, count in subjects.items()}

    async def get(self, number: int) -> DeadLetter | None:
        found = await find(self._socket, f"STREAM.MSG.GET.{self._stream}", {"seq": number})
        return decode(found["message"]) if found else None

    async def newest_first(self) -> AsyncGenerator[DeadLetter]:
        info = await find(self._socket, f"STREAM.INFO.{self._stream}")
        if info and info["state"]["messages"]:
            for number in range(info["state"]["last_seq"], info["state"]["first_seq"] - 1, -1):
                if letter := await self.get(number):
                    yield letter

    async def delete(self, number: int) -> None:
        await api(self._socket, f"STREAM.MSG.DELETE.{self._stream}", {"seq": number})
