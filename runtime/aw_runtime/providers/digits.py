"""Keeps the digits of a call's arguments, which a JSON parser would round to a float's."""

import json
import re

ARGUMENTS = re.compile(rb'"arguments"\s*:\s*(?=\{\s*")')
"""The field in Chat Completions and Responses. Most servers send a string there, but some send an object."""
INPUT = re.compile(rb'"input"\s*:\s*(?=\{\s*")')
"""The field in Anthropic's and Bedrock's APIs."""


def quote_objects(body: bytes, field: re.Pattern[bytes], *, only_with_floats: bool = False) -> bytes:
    """The same JSON, with each object under this field turned into a string of its text."""
    pieces, done, at = [], 0, 0
    while found := field.search(body, at):
        start, floats = found.end(), list[str]()
        decoder = json.JSONDecoder(strict=False, parse_float=floats.append)
        try:
            at = start + decoder.raw_decode(body[start:].decode("latin-1"))[1]  # A character for each byte.
        except (ValueError, RecursionError):
            break
        if floats or not only_with_floats:
            pieces += [body[done:start], json.dumps(body[start:at].decode(errors="replace")).encode()]
            done = at
    return b"".join([*pieces, body[done:]]) if pieces else body
