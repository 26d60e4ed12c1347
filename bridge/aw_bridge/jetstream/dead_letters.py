"""Stores and reads dead letters.

A letter is a summary line of JSON, then the request's header block and body. Those are kept byte for byte, except
that wait tokens are masked.
"""

import json
import math
import re
from collections import Counter
from collections.abc import AsyncGenerator, Collection, Iterable
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

from aw_bridge.connection.socket import Socket
from aw_bridge.jetstream import letter_shares as shares
from aw_bridge.jetstream.api import Json, api, checked, find
from aw_bridge.jetstream.stored import (
    StoredMessage,
    delete_message,
    first_message,
    get_message,
    is_large,
    read_messages,
)
from aw_bridge.jetstream.topology import WEEK, Topology, ensure_stream
from aw_bridge.protocol.frames import Frame, head_of
from aw_bridge.protocol.letters import Letter
from aw_bridge.protocol.requests import Request
from aw_bridge.protocol.retries import read_retry

FORMAT = 2
_WAIT_TOKEN = re.compile(rb"awt_[\w-]{41,}")
MASKED_TOKEN = b"awt_***"
_POSITION = re.compile(rb"Nats-Msg-Id: (\d{19}-\w{1,32})\r\n")
_CUT_BYTES = 1024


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
    position: str
    """The request's position in the queue. A letter that no message caused gets a position made from its time."""

    @property
    def origin(self) -> str:
        """The position at which the request was first sent."""
        retry = read_retry(self.frame.headers)
        return min(retry.origin, self.position) if retry else self.position


async def ensure_dead_letters(socket: Socket, topology: Topology) -> Json:
    limits = {"max_age": WEEK, "duplicate_window": WEEK, "max_msgs": 100_000, "max_bytes": 128 * 2**20}
    return await ensure_stream(socket, topology, topology.dead, subjects=[f"{topology.dead}.*"], **limits)


async def store(
    socket: Socket, topology: Topology, letter: Letter, request: Request, frame: Frame, position: str
) -> Literal["stored", "cut", "no room"]:
    """Store a letter. Calls must not overlap, since each checks the room that is left.

    A letter that would exceed its tenant's share of the stream is truncated, or dropped if it still doesn't fit.
    """
    frame = replace(frame, body=_WAIT_TOKEN.sub(MASKED_TOKEN, frame.body))
    summary = {
        "format": FORMAT,
        "reason": letter.reason,
        "detail": letter.detail,
        "run_id": letter.run_id,
        "wrote": letter.wrote,
        "tenant": request.tenant,
        "env": request.env,
        "session_id": letter.session_id or request.session_id,
        "session": letter.session,
        "user": letter.user,
        "subject": frame.subject.decode(errors="replace"),
        "head_bytes": len(frame.head),
        "body_bytes": len(frame.body),
        "redacted": letter.redacted,
    }
    head = head_of([(b"Nats-Msg-Id", position.encode())])
    line, info = json.dumps(summary).encode() + b"\n", await ensure_dead_letters(socket, topology)
    largest = min(
        limit for limit in (socket.max_payload, info["config"].get("max_msg_size", -1)) if limit > 0
    )
    sent = (frame.head + frame.body)[: max(0, largest - len(head) - len(line))]
    if letter.reason == "failed" and len(sent) < len(frame.head) + len(frame.body):
        return "no room"
    if crowded := shares.is_over_half_full(info, len(line) + len(sent)):
        info = await api(socket, f"STREAM.INFO.{topology.dead}", {"subjects_filter": ">"})
    for cut in (False,) if letter.reason == "failed" else (False, True):
        data = line + (sent[:_CUT_BYTES] if cut else sent)
        if not crowded or shares.fits(info, request.tenant, len(data), wrote=letter.wrote, cut=cut):
            subject = shares.subject_for(topology.dead, letter.reason, request.tenant, len(data))
            await checked(socket, subject.encode(), data, head)
            return "cut" if cut and len(sent) > _CUT_BYTES else "stored"
    return "no room"


def _upgrade(summary: Json) -> Json:
    """Return a stored summary line in the current format."""
    summary = {"format": 1, "session": "", "user": "", "redacted": False, **summary}
    if summary["format"] == 1 and summary["redacted"]:
        summary["body_bytes"] -= 1  # Format 1 overstated the size of a redacted body by one.
    return summary


def decode(message: StoredMessage) -> DeadLetter:
    line, _, request = message.frame.body.partition(b"\n")
    summary = _upgrade(json.loads(line))
    split = summary["head_bytes"]
    number, time = message.number, message.time
    position = _POSITION.search(message.frame.head)
    return DeadLetter(
        number=number,
        time=time,
        letter=Letter(
            summary["reason"],
            summary["detail"],
            summary["run_id"],
            summary["wrote"],
            session=summary["session"],
            user=summary["user"],
            redacted=summary["redacted"],
        ),
        tenant=summary["tenant"],
        env=summary["env"],
        session_id=summary["session_id"],
        frame=Frame(summary["subject"].encode(), b"", request[:split], request[split:]),
        cut=len(request) < split + summary["body_bytes"],
        position=position[1].decode() if position else f"{int(time.timestamp() * 1e9):019}-{number}",
    )


class DeadLetters:
    """Reads and deletes dead letters."""

    def __init__(self, socket: Socket, topology: Topology) -> None:
        self._socket, self._stream = socket, topology.dead

    async def exist(self) -> bool:
        return bool(await find(self._socket, f"STREAM.INFO.{self._stream}"))

    async def counts(self) -> dict[str, int]:
        counts = Counter[str]()
        for subject, count in (await self._with_subjects())["state"].get("subjects", {}).items():
            counts[shares.reason_in(subject)] += count
        return counts

    async def _with_subjects(self) -> Json:
        info = await find(self._socket, f"STREAM.INFO.{self._stream}", {"subjects_filter": ">"})
        return info or {"created": "", "state": {"first_seq": 0, "messages": 0}}

    def _has_large(self, subjects: Iterable[str]) -> bool:
        return any(is_large(self._socket, shares.largest_on(subject)) for subject in subjects)

    async def get(self, number: int) -> DeadLetter | None:
        if number > 0 and self._has_large((await self._with_subjects())["state"].get("subjects", ())):
            found = await first_message(self._socket, self._stream, ">", number - 1, large=True)
        else:
            found = await get_message(self._socket, self._stream, {"seq": number})
        return decode(found) if found and found.number == number else None

    async def newest_first(self, before: float = math.inf) -> AsyncGenerator[DeadLetter]:
        """Yield the letters numbered below `before`, newest first.

        NATS skips deleted numbers only forwards, so this reads pages of growing size.
        """
        state = (await self._with_subjects())["state"]
        if not state["messages"]:
            return
        top, width, large = (
            int(min(state["last_seq"], before - 1)),
            8,
            self._has_large(state.get("subjects", ())),
        )
        while top >= state["first_seq"]:
            page = [letter async for letter in self._read(">", max(0, top - width), top, large)]
            for letter in reversed(page):
                yield letter
            top, width = top - width, min(2 * width, 64)

    async def subjects_of(self, tenants: Collection[str]) -> list[str]:
        """The subjects that may hold these tenants' letters."""
        subjects = (await self._with_subjects())["state"].get("subjects", ())
        return [name for name in subjects if shares.may_be_of(name, tenants)]

    def on(self, subject: str) -> AsyncGenerator[DeadLetter]:
        """Yield the letters on a subject from `subjects_of`, oldest first."""
        return self._read(subject, 0, math.inf, self._has_large([subject]))

    async def _read(self, subject: str, after: int, last: float, large: bool) -> AsyncGenerator[DeadLetter]:
        """Yield the letters numbered above `after` and up to `last`, skipping any message that isn't a letter."""
        async with aclosing(
            read_messages(self._socket, self._stream, subject, after, large=large)
        ) as messages:
            async for message in messages:
                if message.number <= last:
                    with suppress(ValueError, LookupError, TypeError):
                        yield decode(message)
                if message.number >= last:
                    return

    async def delete(self, number: int) -> bool:
        """Delete a letter. Return False if it was already gone."""
        return await delete_message(self._socket, self._stream, number)
