"""A request's tools and output schema, as Pydantic AI describes them."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.tools import ToolDefinition

from aw_runtime.core.messages import ModelRequest, ToolSchema
from aw_runtime.providers.schemas.subsets import is_closed

T = TypeVar("T")
_MAX_ENTRIES = 256


def parameters_of(request: ModelRequest, model: Model) -> ModelRequestParameters:
    tools = [
        ToolDefinition(
            name=t.name, description=t.description, parameters_json_schema=t.parameters, strict=False
        )
        for t in request.tools
    ]
    if request.output_schema is None:
        return ModelRequestParameters(function_tools=tools)
    # With `strict=None`, Pydantic AI adds `additionalProperties: false`. That would leave an open object no fields,
    # and Gemini doesn't support the keyword.
    strict = None if is_closed(request.output_schema) and "gemini" not in model.model_name else False
    return ModelRequestParameters(
        function_tools=tools,
        output_mode="native" if model.profile.get("supports_json_schema_output") else "prompted",
        output_object=OutputObjectDefinition(json_schema=request.output_schema, name="reply", strict=strict),
    )


class ToolsetCache(Generic[T]):
    """Caches a value that is computed from a request's tools and output schema, which seldom change."""

    def __init__(self, make: Callable[[ModelRequest], T]) -> None:
        self._make = make
        self._entries: dict[tuple[str, ...], tuple[list[ToolSchema], dict[str, Any] | None, T]] = {}

    def get(self, request: ModelRequest) -> T:
        names = tuple(tool.name for tool in request.tools)
        entry = self._entries.get(names)
        if not entry or entry[0] != request.tools or entry[1] != request.output_schema:
            if len(self._entries) >= _MAX_ENTRIES:
                self._entries.clear()
            entry = self._entries[names] = (list(request.tools), request.output_schema, self._make(request))
        return entry[2]
