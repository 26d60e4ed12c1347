"""Finds a stream's messages by what is in them, where subjects can't tell."""

import asyncio
import zlib
from collections.abc import AsyncGenerator, Callable, Collection
from contextlib import aclosing

from aw_bridge.connection.socket import Socket
from aw_bridge.jetstream.api import Json
from aw_bridge.jetstream.stored import StoredMessage, first_message, get_message, is_large, read_messages

_KEY_BYTES = 4
_ENTRY_BYTES = 2 * _KEY_BYTES


def _hashed(key: str) -> bytes:
    return zlib.crc32(key.encode()).to_bytes(_KEY_BYTES)


class StreamIndex:
    """The first search reads the whole stream, and later ones only what is new. It holds 8 bytes for each message."""

    def __init__(self, keys_of: Callable[[StoredMessage], tuple[str, str]]) -> None:
        self._keys_of, self._lock = keys_of, asyncio.Lock()
        self._created, self._first = "", 1
        self._entries = bytearray()
        """The hashes of each message's two keys, from the message numbered `_first` on."""
        self._large: set[int] = set()

    async def find(
        self, socket: Socket, stream: Json, keys: Collection[str]
    ) -> AsyncGenerator[StoredMessage]:
        """Yield the messages that have any of the keys, oldest first. `stream` is the stream's info."""
        async with self._lock:
            await self._catch_up(socket, stream)
            numbers = sorted({number for key in keys for number in self._numbers_with(key)})
        for number in numbers:
            name, large = stream["config"]["name"], number in self._large
            found = await (
                first_message(socket, name, ">", number - 1, large=True)
                if large
                else get_message(socket, name, {"seq": number})
            )
            if found and found.number == number and any(key in keys for key in self._keys_of(found)):
                yield found

    async def _catch_up(self, socket: Socket, stream: Json) -> None:
        config, state = stream["config"], stream["state"]
        if stream["created"] != self._created:  # A stream that is made again numbers its messages from 1.
            self._created, self._first, self._entries, self._large = stream["created"], 1, bytearray(), set()
        if state["first_seq"] > self._first:
            del self._entries[: (state["first_seq"] - self._first) * _ENTRY_BYTES]
            self._first = state["first_seq"]
            self._large = {number for number in self._large if number >= self._first}
        if (last := self._first - 1 + len(self._entries) // _ENTRY_BYTES) >= state["last_seq"]:
            return
        by_consumer = config["retention"] == "limits" and is_large(socket, state["bytes"])
        async with aclosing(
            read_messages(socket, config["name"], ">", last, large=by_consumer, many=True)
        ) as new:
            async for message in new:
                self._entries += bytes((message.number - self._first) * _ENTRY_BYTES - len(self._entries))
                self._entries += b"".join(map(_hashed, self._keys_of(message)))
                if by_consumer and is_large(socket, len(message.frame.head) + len(message.frame.body)):
                    self._large.add(message.number)
                if message.number >= state["last_seq"]:
                    return

    def _numbers_with(self, key: str) -> list[int]:
        """Two keys may have the same hash, so some of these messages may not have the key."""
        numbers, hashed, place = [], _hashed(key), -1
        while (place := self._entries.find(hashed, place + 1)) >= 0:
            numbers.append(self._first + place // _ENTRY_BYTES)
        return numbers
