"""Fits a request's tools and output schema to what one model takes."""

import re
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from aw_runtime.core.messages import Message, ModelAnswer, ModelRequest, ToolSchema
from aw_runtime.core.values import as_text
from aw_runtime.providers.parameters import PerToolset
from aw_runtime.providers.schemas import aliases, roots, subsets
from aw_runtime.providers.schemas.repair import Schema, repaired

_NO_TOOL = ToolSchema("no_tool", "You have no tools. Never call this.", {"type": "object", "properties": {}})
_IN_WORDS = (
    "If you have tools, first call those that you need. Your final answer must be JSON that fits this schema, "
    "with nothing before or after it:\n"
)
_OF_A_TOOL = re.compile(
    r"schema for (function|tool)|function_?declaration|input_?schema|tools[.\[]\d", re.IGNORECASE
)
_OF_A_SCHEMA = re.compile(r"schema|response.?format|output_?config|grammar", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Needs:
    schemas: Literal["any", "inlined", "openapi"]
    formats: Literal["any", "closed", "none"]
    """Which output schemas it takes as a response format. Others are described in the system prompt."""
    format_beside_tools: bool
    """The model can call a tool under a response format. Under vLLM or Ollama it can't, and nothing says so."""
    placeholder_tool: bool
    """The provider refuses a history that has calls, as after a handoff, in a request that has no tools."""


class _Toolset(NamedTuple):
    tools: list[ToolSchema]
    aliases: dict[str, str]
    response_format: Schema | None = None
    in_words: str = ""
    wraps: bool = False


class Fitter:
    def __init__(self, needs: Needs) -> None:
        self.needs, self._toolsets = needs, PerToolset(self._toolset)

    def fit(self, request: ModelRequest) -> ModelRequest:
        toolset = self._toolsets.get(request)
        prompt, messages = request.system_prompt, request.messages
        tools, response_format = toolset.tools, toolset.response_format
        if tools and response_format and not self.needs.format_beside_tools:
            response_format = None  # Under it, a model that has yet to act could only claim that it had.
        if toolset.in_words and not response_format:
            prompt = f"{prompt}\n\n{toolset.in_words}".lstrip()
        if self.needs.placeholder_tool and not tools and _has_calls(messages):
            tools = [_NO_TOOL]
        if toolset.aliases:
            messages = [aliases.in_history(message, toolset.aliases) for message in messages]
        return ModelRequest(prompt, messages, tools, response_format, request.step)

    def wraps(self, request: ModelRequest) -> bool:
        """Whether the reply is asked for inside an object."""
        return request.output_schema is not None and self._toolsets.get(request).wraps

    def restore(self, request: ModelRequest, answer: ModelAnswer) -> None:
        """Make the answer to a fitted request an answer to this one."""
        if answer.tool_calls:
            aliases.undo(answer, self._toolsets.get(request).aliases)
        elif self.wraps(request):
            answer.text = roots.unwrapped(answer.text)

    def after(self, refusal: str, sent: ModelRequest) -> "Fitter | None":
        """A fitter that avoids what was refused, if there is one. A gateway may give a model any name."""
        needs = self.needs
        if sent.tools and needs.schemas != "openapi" and _OF_A_TOOL.search(refusal):
            return Fitter(replace(needs, schemas="openapi"))
        if sent.output_schema and _OF_A_SCHEMA.search(refusal):
            return Fitter(replace(needs, formats="none"))
        if not sent.tools and _has_calls(sent.messages) and "tool" in refusal.lower():
            return Fitter(replace(needs, placeholder_tool=True))
        return None

    def _toolset(self, request: ModelRequest) -> _Toolset:
        toolset = _Toolset([], {})
        for tool in request.tools:
            parameters = roots.as_parameters(repaired(tool.parameters))
            toolset.aliases.update(aliases.aliases_in(parameters))
            parameters = self._in_subset(aliases.in_schema(parameters, toolset.aliases))
            # Bedrock refuses an empty description.
            toolset.tools.append(ToolSchema(tool.name, tool.description or tool.name, parameters))
        if request.output_schema is None:
            return toolset
        output = roots.as_output(own := repaired(request.output_schema))
        takes = self.needs.formats == "any" or (self.needs.formats == "closed" and subsets.is_closed(output))
        return toolset._replace(
            response_format=self._in_subset(output) if takes else None,
            in_words=_IN_WORDS + as_text(output),
            wraps=roots.needs_wrapping(own),
        )

    def _in_subset(self, schema: Schema) -> Schema:
        schema = schema if self.needs.schemas == "any" else subsets.inlined(schema)
        return subsets.as_openapi(schema) if self.needs.schemas == "openapi" else schema


def _has_calls(messages: list[Message]) -> bool:
    return any(message.tool_calls for message in messages)
