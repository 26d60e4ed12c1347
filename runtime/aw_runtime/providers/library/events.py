"""Tidies an answer before the SDK sees it.

Text deltas that arrive in one read are joined, since an event costs the SDK and Pydantic AI far more than its
length does. A replica that is behind finds more of them in each read, so this is what lets it catch up.
"""

import json
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any

import httpx2
from pydantic_core import from_json

from aw_runtime.providers import digits

_DELTAS = (b"event: content_block_delta\ndata: ", b"event: response.output_text.delta\ndata: ")
_COUNTED = (b"event: message_start\n", b"event: message_delta\n")
_ITEMS = b"event: response.output_item."
_READABLE = ("text/event-stream", "application/json")
_EACH_ITS_OWN = ("sequence_number", "obfuscation")


async def tidy_events(response: httpx2.Response) -> None:
    """A response hook, for the SDKs of Anthropic and OpenAI."""
    if response.is_success and response.headers.get("content-type", "").startswith(_READABLE):
        response.stream = _Tidied(response)
        response.headers.pop("content-encoding", None)


class _Tidied(httpx2.AsyncByteStream):
    def __init__(self, response: httpx2.Response) -> None:
        self._original = httpx2.Response(200, headers=response.headers.copy(), stream=response.stream)
        self._anthropic = response.url.path.endswith("/messages")
        # Outside Chat Completions, the provider's own tools use the same fields, and the library wants objects there.
        self._exact = partial(
            digits.quoted,
            field=digits.INPUT if self._anthropic else digits.ARGUMENTS,
            only_with_floats=not response.url.path.endswith("/completions"),
        )

    async def __aiter__(self) -> AsyncIterator[bytes]:
        if not self._original.headers.get("content-type", "").startswith("text/event-stream"):
            body = self._exact(await self._original.aread())
            yield _with_usage(body) if self._anthropic else body
            return
        rest = b""
        async for data in self._original.aiter_bytes():
            *events, rest = (rest + data).replace(b"\r\n", b"\n").split(b"\n\n")
            if events:
                yield b"\n\n".join([*map(_mended, map(self._exact, _joined(events))), b""])
        yield rest

    async def aclose(self) -> None:
        await self._original.aclose()


def _mended(event: bytes) -> bytes:
    if event.startswith(_COUNTED):
        head, _, body = event.partition(b"data: ")
        return b"%bdata: %b" % (head, _with_usage(body))
    return _with_id(event)


def _with_usage(body: bytes) -> bytes:
    """Anthropic always counts, but a gateway may not, and the library then fails. Nothing counted is estimated."""
    with suppress(ValueError, AttributeError):
        fields = json.loads(body)
        if not (message := fields.get("message", fields)).get("usage"):
            message["usage"] = {"input_tokens": 0, "output_tokens": 0}
            return json.dumps(fields).encode()
    return body


def _with_id(event: bytes) -> bytes:
    """llama.cpp gives a call no `id`, and its arguments its `call_id` as theirs. The library would drop them."""
    if event.startswith(_ITEMS) and b'"call_id"' in event:
        head, _, body = event.partition(b"data: ")
        with suppress(ValueError, LookupError, TypeError):
            fields = json.loads(body)
            if "id" not in fields["item"]:
                fields["item"]["id"] = fields["item"]["call_id"]
                return b"%bdata: %b" % (head, json.dumps(fields).encode())
    return event


def _joined(events: list[bytes]) -> list[bytes]:
    kept = []
    for rest, group in groupby(map(_read, events), lambda read: read[0]):
        run = list(group)
        kept += [event for _, _, event in run] if rest is None or len(run) == 1 else [_one(run)]
    return kept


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
