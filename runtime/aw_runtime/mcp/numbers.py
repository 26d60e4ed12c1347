"""Sends a call's numbers as the model wrote them.

The SDK would round them to floats. So each passes through it as a string with a marker in front, and the
transport removes the quotes and the marker.
"""

import secrets
from contextlib import suppress
from dataclasses import replace
from typing import Any

import httpx2
from anyio.abc import ObjectSendStream
from mcp import types
from mcp.shared.message import SessionMessage
from pydantic_core import to_json

from aw_digits import Number, unquote
from aw_runtime.core.arguments import Arguments, all_types, mapped
from aw_runtime.core.output import misfit

_MARK = secrets.token_hex(16)


def mark_numbers(args: Arguments, schema: Arguments) -> Arguments:
    """The arguments with each Number as a marked string.

    Where the schema also takes a string, the number is sent as a real string, since the server's own parser
    might round it.
    """

    def as_string(value: Any, choices: list[Arguments]) -> Any:
        return (
            str(value) if isinstance(value, Number) and {"number", "string"} <= all_types(choices) else value
        )

    with suppress(Exception):  # A schema that we can't apply is left to its server.
        if (strings := mapped(args, schema, schema, as_string)) != args and not misfit(strings, schema):
            args = strings
    return dict(
        mapped(args, None, {}, lambda value, _: f"{_MARK}{value}" if isinstance(value, Number) else value)
    )


class HttpClient(httpx2.AsyncClient):
    def build_request(self, *args: Any, json: Any = None, **options: Any) -> httpx2.Request:
        if json is not None:
            options["content"] = unquote(to_json(json), _MARK)
        return super().build_request(*args, **options)


class _Request(types.JSONRPCRequest):
    def model_dump_json(self, **options: Any) -> str:
        return unquote(super().model_dump_json(**options).encode(), _MARK).decode()


class StdioWriter(ObjectSendStream[SessionMessage]):
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    async def send(self, item: SessionMessage) -> None:
        if isinstance(item.message, types.JSONRPCRequest):
            item = replace(item, message=_Request(**item.message.model_dump(exclude_unset=True)))
        await self._stream.send(item)

    async def aclose(self) -> None:
        await self._stream.aclose()
