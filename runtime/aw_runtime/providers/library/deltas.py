"""Joins the text deltas that arrive in one read, before the SDK sees them.

An event costs the SDK and Pydantic AI far more than its length does. A replica that is behind finds more
events in each read, so this is what lets it catch up.
"""

import json
from collections.abc import AsyncIterator
from itertools import groupby
from typing import Any

import httpx2
from pydantic_core import from_json

_DELTAS = (b"event: content_block_delta\ndata: ", b"event: response.output_text.delta\ndata: ")
_EACH_ITS_OWN = ("sequence_number", "obfuscation")


async def join_deltas(response: httpx2.Response) -> None:
    """A response hook, for Anthropic's Messages and OpenAI's Responses."""
    headers = response.headers
    if headers.get("content-type", "").startswith("text/event-stream") and "content-encoding" not in headers:
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        response.stream = _Joining(response.stream)


class _Joining(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for data in self._stream:
            yield joined(data)

    async def aclose(self) -> None:
        await self._stream.aclose()


def joined(data: bytes) -> bytes:
    """What comes before the first blank line, or after the last, may be part of an event, and is left as it is."""
    events = data.split(b"\n\n")
    if len(events) < 4:
        return data
    kept = [events[0]]
    for rest, group in groupby(map(_read, events[1:-1]), lambda read: read[0]):
        run = list(group)
        kept += [event for _, _, event in run] if rest is None or len(run) == 1 else [_one(run)]
    return b"\n\n".join([*kept, events[-1]])


def _read(event: bytes) -> tuple[dict[str, Any] | None, str, bytes]:
    """If it is a text delta: all of it but the text, and the text."""
    if event.startswith(_DELTAS):
        try:
            fields = from_json(event.partition(b"data: ")[2])
            text = fields.pop("delta") if isinstance(fields["delta"], str) else fields["delta"].pop("text")
            for name in _EACH_ITS_OWN:
                fields.pop(name, None)
            if isinstance(text, str) and not fields.get("logprobs"):
                return fields, text, event
        except (ValueError, LookupError, TypeError, AttributeError):
            pass
    return None, "", event


def _one(run: list[tuple[dict[str, Any] | None, str, bytes]]) -> bytes:
    head, _, body = run[-1][2].partition(b"data: ")
    fields, text = from_json(body), "".join([text for _, text, _ in run])
    fields["delta"] = text if isinstance(fields["delta"], str) else fields["delta"] | {"text": text}
    return b"%bdata: %b" % (head, json.dumps(fields).encode())
