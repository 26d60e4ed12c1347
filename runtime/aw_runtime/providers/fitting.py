"""Adapts a request's tools and output schema to what one model accepts."""

import re
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from aw_runtime.core.messages import Message, ModelAnswer, ModelRequest, ToolSchema
from aw_runtime.core.values import as_text
from aw_runtime.providers.parameters import ToolsetCache
from aw_runtime.providers.schemas import aliases, roots, subsets
from aw_runtime.providers.schemas.repair import Schema, repaired

_NO_TOOL = ToolSchema("no_tool", "You have no tools. Never call this.", {"type": "object", "properties": {}})
_SCHEMA_PROMPT = (
    "If you have tools, first call those that you need. Your final answer must be JSON that fits this schema, "
    "with nothing before or after it:\n"
)
_ABOUT_TOOL_SCHEMA = re.compile(
    r"schema for (function|tool)|function_?declaration|input_?schema|tools[.\[]\d", re.IGNORECASE
)
_ABOUT_OUTPUT_SCHEMA = re.compile(r"schema|response.?format|output_?config|grammar", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class ModelLimits:
    """A model's limits on tools and schemas."""

    schemas: Literal["any", "inlined", "openapi"]
    formats: Literal["any", "closed", "none"]
    """Which output schemas the model takes as a response format. Others are described in the system prompt."""
    format_beside_tools: bool
    """The model can call a tool under a response format. On vLLM or Ollama it can't, and no error says so."""
    placeholder_tool: bool
    """The provider refuses a history that has calls, as after a handoff, in a request that has no tools."""


class _Toolset(NamedTuple):
    tools: list[ToolSchema]
    aliases: dict[str, str]
    response_format: Schema | None = None
    schema_prompt: str = ""
    wraps: bool = False


class Fitter:
    def __init__(self, limits: ModelLimits) -> None:
        self.limits, self._toolsets = limits, ToolsetCache(self._toolset)

    def fit(self, request: ModelRequest) -> ModelRequest:
        toolset = self._toolsets.get(request)
        prompt, messages = request.system_prompt, request.messages
        tools, response_format = toolset.tools, toolset.response_format
        if tools and response_format and not self.limits.format_beside_tools:
            # The format would stop the model calling tools, so it could only claim to have acted.
            response_format = None
        if toolset.schema_prompt and not response_format:
            prompt = f"{prompt}\n\n{toolset.schema_prompt}".lstrip()
        if self.limits.placeholder_tool and not tools and _has_calls(messages):
            tools = [_NO_TOOL]
        if toolset.aliases:
            messages = [aliases.in_history(message, toolset.aliases) for message in messages]
        return ModelRequest(prompt, messages, tools, response_format, request.step)

    def wraps(self, request: ModelRequest) -> bool:
        """Whether the reply is asked for inside an object."""
        return request.output_schema is not None and self._toolsets.get(request).wraps

    def restore(self, request: ModelRequest, answer: ModelAnswer) -> None:
        """Undo the fitting in the answer: restore aliased parameter names, and unwrap a wrapped reply."""
        if answer.tool_calls:
            aliases.undo(answer, self._toolsets.get(request).aliases)
        elif self.wraps(request):
            answer.text = roots.unwrapped(answer.text)

    def after(self, refusal: str, sent: ModelRequest) -> "Fitter | None":
        """A fitter that avoids what the server refused, or None.

        A gateway may give a model any name, so a refusal may be the first sign of its limits.
        """
        limits = self.limits
        if sent.tools and limits.schemas != "openapi" and _ABOUT_TOOL_SCHEMA.search(refusal):
            return Fitter(replace(limits, schemas="openapi"))
        if sent.output_schema and _ABOUT_OUTPUT_SCHEMA.search(refusal):
            return Fitter(replace(limits, formats="none"))
        if not sent.tools and _has_calls(sent.messages) and "tool" in refusal.lower():
            return Fitter(replace(limits, placeholder_tool=True))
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
        takes = self.limits.formats == "any" or (
            self.limits.formats == "closed" and subsets.is_closed(output)
        )
        return toolset._replace(
            response_format=self._in_subset(output) if takes else None,
            schema_prompt=_SCHEMA_PROMPT + as_text(output),
            wraps=roots.needs_wrapping(own),
        )

    def _in_subset(self, schema: Schema) -> Schema:
        schema = schema if self.limits.schemas == "any" else subsets.inlined(schema)
        return subsets.as_openapi(schema) if self.limits.schemas == "openapi" else schema


def _has_calls(messages: list[Message]) -> bool:
    return any(message.tool_calls for message in messages)
