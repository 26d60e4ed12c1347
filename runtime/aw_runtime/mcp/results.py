"""Converts an MCP tool's result to the value that the model is given."""

from base64 import b64decode
from contextlib import suppress
from typing import Any

from mcp import types
from pydantic import TypeAdapter, ValidationError

from aw_runtime.core.values import as_text, parse_json

_TEXTUAL = ("text/", "json", "xml", "yaml")
_BLOCK: TypeAdapter[types.ContentBlock] = TypeAdapter(types.ContentBlock)


def parse_leniently(result: dict[str, Any]) -> types.CallToolResult:
    """Read a result that doesn't have the protocol's shape. A block that doesn't fit becomes text."""
    data = result.get("structuredContent")
    content = result.get("content") or ([result] if data is None else [])
    blocks = [*map(_block, content if isinstance(content, list) else [content])]
    return types.CallToolResult(content=blocks, structured_content=data, is_error=bool(result.get("isError")))


def _block(block: Any) -> types.ContentBlock:
    try:
        return _BLOCK.validate_python(block)
    except ValidationError:
        return types.TextContent(text=as_text(block))


def value_of(result: types.CallToolResult) -> Any:
    """The result's structured content, with any text that doesn't just repeat it. Otherwise the result's text."""
    texts, data = [*map(_text_of, result.content)], result.structured_content
    if data is None:
        text = "\n".join(texts)
        return value if isinstance(value := _parsed(text), dict | list) else text
    # Servers wrap a value that isn't an object as `result`, and repeat each item of a list in a text block.
    inner = data["result"] if isinstance(data, dict) and data.keys() == {"result"} else data
    repeats = [data, inner, *(inner if isinstance(inner, list) else ())]
    known = set(map(as_text, repeats))
    more = [text for text in texts if text and text not in known and _parsed(text) not in repeats]
    return {"data": data, "text": "\n".join(more)} if more else data


def _parsed(text: str) -> Any:
    with suppress(ValueError):
        return parse_json(text)
    return text


def _text_of(block: types.ContentBlock) -> str:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ResourceLink):
        about = ": ".join(filter(None, (block.title or block.name, block.description)))
        return f"[link to {block.uri}] {about}"
    if not isinstance(block, types.EmbeddedResource):
        return f"[{block.type} left out]"
    resource = block.resource
    if isinstance(resource, types.TextResourceContents):
        return f"[{resource.uri}]\n{resource.text}"
    if any(mark in (resource.mime_type or "") for mark in _TEXTUAL):
        with suppress(ValueError):
            return f"[{resource.uri}]\n{b64decode(resource.blob).decode()}"
    return f"[{resource.uri} ({resource.mime_type or 'binary'}) left out]"
