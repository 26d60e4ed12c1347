"""Rewrites a provider's response before the SDK parses it: fills in missing fields, and keeps numbers' digits.

Text deltas that arrive in one read are also merged, since the SDK and Pydantic AI spend most of their CPU per
event. A replica that is behind finds more deltas in each read, so merging lets it catch up.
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
from aw_runtime.providers.pacing import PACER, Pacer

_DELTAS = (b"event: content_block_delta\ndata: ", b"event: response.output_text.delta\ndata: ")
_EVENTS_WITH_USAGE = (b"event: message_start\n", b"event: message_delta\n")
_ITEMS = b"event: response.output_item."
_READABLE = ("text/event-stream", "application/json")
_PER_EVENT_FIELDS = ("sequence_number", "obfuscation")


async def rewrite_response(response: httpx2.Response) -> None:
    """A response hook, for the SDKs of Anthropic and OpenAI."""
    if response.is_success and response.headers.get("content-type", "").startswith(_READABLE):
        response.stream = _RewrittenStream(response)
        response.headers.pop("content-encoding", None)


class _RewrittenStream(httpx2.AsyncByteStream):
    def __init__(self, response: httpx2.Response) -> None:
        self._original = httpx2.Response(200, headers=response.headers.copy(), stream=response.stream)
        # httpx2 wraps the transport's stream, which has this attribute if the transport is aiohttp.
        self._source = getattr(getattr(response.stream, "_stream", None), "_aiohttp_response", None)
        self._anthropic = response.url.path.endswith("/messages")
        # Outside Chat Completions the provider's own tools use the same fields, and Pydantic AI needs objects
        # there. So only arguments that hold a float are turned into text.
        self._keep_digits = partial(
            digits.quote_objects,
            field=digits.INPUT if self._anthropic else digits.ARGUMENTS,
            only_with_floats=not response.url.path.endswith("/completions"),
        )

    async def __aiter__(self) -> AsyncIterator[bytes]:
        if not self._original.headers.get("content-type", "").startswith("text/event-stream"):
            body = self._keep_digits(await self._original.aread())
            yield _with_usage(body) if self._anthropic else body
            return
        rest, pacer = b"", PACER.get() or Pacer()
        async for data in self._original.aiter_bytes():
            pacer.note_read(self._source)
            *events, rest = (rest + data).replace(b"\r\n", b"\n").split(b"\n\n")
            if events:
                yield b"\n\n".join(
                    [*map(_with_missing_fields, map(self._keep_digits, _merge_deltas(events))), b""]
                )
            await pacer.before_read(self._source)
        yield rest

    async def aclose(self) -> None:
        await self._original.aclose()


def _with_missing_fields(event: bytes) -> bytes:
    if event.startswith(_EVENTS_WITH_USAGE):
        head, _, body = event.partition(b"data: ")
        return b"%bdata: %b" % (head, _with_usage(body))
    return _with_id(event)


def _with_usage(body: bytes) -> bytes:
    """Add a usage of zero if there is none.

    Gateways may omit it, and Pydantic AI then fails. Zero is estimated later.
    """
    with suppress(ValueError, AttributeError):
        fields = json.loads(body)
        if not (message := fields.get("message", fields)).get("usage"):
            message["usage"] = {"input_tokens": 0, "output_tokens": 0}
            return json.dumps(fields).encode()
    return body


def _with_id(event: bytes) -> bytes:
    """Give a call with no `id` its `call_id`. llama.cpp omits the `id`, and Pydantic AI would drop the arguments."""
    if event.startswith(_ITEMS) and b'"call_id"' in event:
        head, _, body = event.partition(b"data: ")
        with suppress(ValueError, LookupError, TypeError):
            fields = json.loads(body)
            if "id" not in fields["item"]:
                fields["item"]["id"] = fields["item"]["call_id"]
                return b"%bdata: %b" % (head, json.dumps(fields).encode())
    return event


def _merge_deltas(events: list[bytes]) -> list[bytes]:
    """Merge each run of text deltas that differ only in their text."""
    kept = []
    for rest, group in groupby(map(_split_delta, events), lambda read: read[0]):
        run = list(group)
        kept += [event for _, _, event in run] if rest is None or len(run) == 1 else [_merge_run(run)]
    return kept


def _split_delta(event: bytes) -> tuple[dict[str, Any] | None, str, bytes]:
    """Split a text delta into (its other fields, its text, the event).

    Any other event gives (None, "", the event).
    """
    if event.startswith(_DELTAS):
        try:
            fields = from_json(event.partition(b"data: ")[2])
            text = fields.pop("delta") if isinstance(fields["delta"], str) else fields["delta"].pop("text")
            for name in _PER_EVENT_FIELDS:
                fields.pop(name, None)
            if isinstance(text, str) and not fields.get("logprobs"):
                return fields, text, event
        except (ValueError, LookupError, TypeError, AttributeError):
            pass
    return None, "", event


def _merge_run(run: list[tuple[dict[str, Any] | None, str, bytes]]) -> bytes:
    head, _, body = run[-1][2].partition(b"data: ")
    fields, text = from_json(body), "".join([text for _, text, _ in run])
    fields["delta"] = text if isinstance(fields["delta"], str) else fields["delta"] | {"text": text}
    return b"%bdata: %b" % (head, json.dumps(fields).encode())
