"""Anthropic refuses a parameter with a name such as `$filter` or `größe`, so the model knows it by an alias."""

import re
from dataclasses import replace
from zlib import crc32

from aw_runtime.core.messages import Message, ModelAnswer
from aw_runtime.core.values import as_text
from aw_runtime.providers.schemas.repair import Schema, with_note

_INVALID_CHARACTER = re.compile(r"[^A-Za-z0-9_.-]")


def aliases_in(parameters: Schema) -> dict[str, str]:
    """An alias for each parameter name that would be refused. Each ends in a digest, so no other text matches it."""
    return {
        name: f"{_INVALID_CHARACTER.sub('_', name)[:55]}_{crc32(name.encode()):08x}"
        for name in parameters["properties"]
        if _INVALID_CHARACTER.search(name) or not 0 < len(name) <= 64
    }


def in_schema(parameters: Schema, aliases: dict[str, str]) -> Schema:
    fields = {
        aliases.get(name, name): with_note(field, f"Also called {name}") if name in aliases else field
        for name, field in parameters["properties"].items()
    }
    required = [aliases.get(name, name) for name in parameters.get("required", ())]
    return parameters | {"properties": fields} | ({"required": required} if required else {})


def in_history(message: Message, aliases: dict[str, str]) -> Message:
    calls = tuple(
        replace(call, args={aliases.get(name, name): value for name, value in call.args.items()})
        for call in message.tool_calls or ()
    )
    return replace(message, tool_calls=calls) if calls else message


def undo(answer: ModelAnswer, aliases: dict[str, str]) -> None:
    """Put the real names back in an answer's calls. The arguments stay text, so that numbers keep their digits."""
    for call in answer.tool_calls:
        for name, alias in aliases.items():
            call.args = call.args.replace(alias, as_text([name])[2:-2])
