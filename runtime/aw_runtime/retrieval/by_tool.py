"""Asks a tool for passages, from a corpus that is kept elsewhere."""

import asyncio
from typing import Any

from aw_runtime.core.events import Passage
from aw_runtime.core.values import as_text, salvage
from aw_runtime.engine import usercode
from aw_runtime.engine.parts import Query
from aw_runtime.engine.tool_types import ToolContext
from aw_runtime.engine.tools import Tool
from aw_runtime.retrieval.rankings import interleaved

_COUNT_PARAMETERS = ("top_k", "limit")


class ToolSearch:
    by_tool = True

    def __init__(self, tool: Tool) -> None:
        name, schema = tool.schema.name, tool.schema.parameters
        if tool.effect != "read" or tool.approval:
            raise ValueError(f'knowledge.tool: {name} must have the effect "read", and need no approval')
        parameters, self.tool = [*schema.get("properties", ())], tool
        required = [
            parameter for parameter in schema.get("required", ()) if parameter not in _COUNT_PARAMETERS
        ]
        queries = (
            required or [parameter for parameter in parameters if parameter == "query"] or parameters[:1]
        )
        if len(queries) != 1:
            raise ValueError(
                f"knowledge.tool: {name} must take the query, and require nothing else but top_k or limit"
            )
        self._query = queries[0]
        self._counts = [parameter for parameter in _COUNT_PARAMETERS if parameter in parameters]

    def __str__(self) -> str:
        return f"from {self.tool.schema.name}"

    async def search(
        self, query: Query, count: int, context: ToolContext
    ) -> tuple[list[Passage], str | None]:
        """Ask the tool about the conversation and about the message alone, and interleave the results."""
        answers = await asyncio.gather(
            *(self._ask(text, count, context) for text in query.texts), return_exceptions=True
        )
        found = [answer for answer in answers if isinstance(answer, list)]
        if not found:
            raise next(answer for answer in answers if isinstance(answer, BaseException))
        return interleaved(found)[:count], None

    async def _ask(self, text: str, count: int, context: ToolContext) -> list[Passage]:
        args = self.tool.parse({self._query: text, **dict.fromkeys(self._counts, count)})
        result = await self.tool.invoke(args, lambda: context, lambda _: None)
        with usercode.no_exit():
            return [*map(self._passage, _hits(salvage(result))[:count])]

    async def warm(self) -> None:
        """There is nothing to prepare."""

    async def aclose(self) -> None:
        """There is nothing to close."""

    def _passage(self, hit: Any) -> Passage:
        fields = hit if isinstance(hit, dict) else {}
        text = fields.get("text") or fields.get("content") or hit
        return Passage(as_text(fields.get("source") or self.tool.schema.name)[:1000], as_text(text))


def _hits(result: Any) -> list[Any]:
    """The hits in a tool's result, which may be a list, one hit, or an object that wraps a list as MCP does."""
    if isinstance(result, dict) and not {"text", "content"} & result.keys():
        lists = [value for value in result.values() if isinstance(value, list)]
        result = lists[0] if len(lists) == 1 else result
    return [hit for hit in (result if isinstance(result, list) else [result]) if hit]
