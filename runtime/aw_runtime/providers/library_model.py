"""Our `Model` protocol over `pydantic_ai.direct`."""

from collections.abc import Callable
from typing import Any

import aiohttp
import httpx2
from pydantic_ai import exceptions as errors
from pydantic_ai import messages as parts
from pydantic_ai.direct import model_request, model_request_stream
from pydantic_ai.models import Model as LibraryModel
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from aw_runtime.core.messages import Message, ModelAnswer, ModelError, ModelRequest, ToolCall

_REASONING_FIELDS = ("content", "id", "signature", "provider_name", "provider_details")


class ProviderModel:
    def __init__(self, model: LibraryModel, settings: ModelSettings) -> None:
        self._model = model
        self._settings = settings
        # Reading the profile here also builds it off the event loop.
        self._has_response_format = bool(model.profile.get("supports_json_schema_output"))

    async def complete(self, request: ModelRequest, on_text: Callable[[str], None] | None) -> ModelAnswer:
        messages = _to_library(request)
        options: dict[str, Any] = {
            "model_settings": self._settings,
            "model_request_parameters": self._parameters(request),
            "instrument": False,
        }
        try:
            if on_text is None:
                response = await model_request(self._model, messages, **options)
            else:
                async with model_request_stream(self._model, messages, **options) as stream:
                    async for event in stream:
                        if text := _text_of(event):
                            on_text(text)
                response = stream.get()
        except errors.ModelAPIError as error:
            raise _model_error(error) from None
        except (errors.UnexpectedModelBehavior, httpx2.TransportError, aiohttp.ClientError, OSError) as error:
            retryable = not isinstance(error, errors.ContentFilterError)
            raise ModelError(f"{type(error).__name__}: {error}", retryable=retryable) from None
        if response.state != "complete":
            raise ModelError("the provider's stream ended early", retryable=True)
        return _from_library(response)

    async def aclose(self) -> None:
        if close := getattr(getattr(self._model, "client", None), "close", None):
            closing = close()
            if hasattr(closing, "__await__"):
                await closing

    def _parameters(self, request: ModelRequest) -> ModelRequestParameters:
        tools = [
            ToolDefinition(
                name=t.name, description=t.description, parameters_json_schema=t.parameters, strict=False
            )
            for t in request.tools
        ]
        if request.output_schema is None:
            return ModelRequestParameters(function_tools=tools)
        return ModelRequestParameters(
            function_tools=tools,
            output_mode="native" if self._has_response_format else "prompted",
            output_object=OutputObjectDefinition(json_schema=request.output_schema, name="reply"),
        )


def _model_error(error: errors.ModelAPIError) -> ModelError:
    detail = f"{type(error).__name__}: {error.body or error}"
    retryable = not isinstance(error, errors.ModelRequestRejectedError)
    if isinstance(error, errors.ModelHTTPError):
        detail = f"HTTP {error.status_code}: {error.body or error}"
        retryable = error.status_code in (408, 409, 429) or error.status_code >= 500
    cause: BaseException | None = error
    while cause and not isinstance(cause, aiohttp.ClientConnectorError):
        cause = cause.__cause__
    if cause:  # The transport calls every failure to connect a timeout.
        detail = f"can't connect to the provider: {cause}"
    retryable = retryable and not isinstance(error, errors.ModelQuotaExceededError)
    return ModelError(detail, retryable=retryable, retry_after=error.retry_after)


def _text_of(event: parts.ModelResponseStreamEvent) -> str:
    match event:
        case parts.PartStartEvent(part=parts.TextPart(content=text)):
            return text
        case parts.PartDeltaEvent(delta=parts.TextPartDelta(content_delta=text)):
            return text
    return ""


def _to_library(request: ModelRequest) -> list[parts.ModelMessage]:
    asked: list[parts.ModelRequestPart] = []
    if request.system_prompt:
        asked.append(parts.SystemPromptPart(request.system_prompt))
    messages: list[parts.ModelMessage] = []
    for message in request.messages:
        if message.role == "user":
            # Some providers refuse a blank message.
            asked.append(parts.UserPromptPart(message.content if message.content.strip() else "(no text)"))
        elif message.role == "tool":
            asked.append(parts.ToolReturnPart(message.name or "", message.content, message.call_id or ""))
        else:
            if asked:
                messages.append(parts.ModelRequest(asked))
            messages.append(parts.ModelResponse(_answer_parts(message)))
            asked = []
    return [*messages, parts.ModelRequest(asked)] if asked else messages


def _answer_parts(message: Message) -> list[parts.ModelResponsePart]:
    answer: list[parts.ModelResponsePart] = []
    signed = {}
    for block in message.reasoning or ():
        if "call_id" in block:
            signed[block["call_id"]] = {name: block[name] for name in ("provider_name", "provider_details")}
        else:
            answer.append(parts.ThinkingPart(**{name: block[name] for name in _REASONING_FIELDS}))
    if message.content:
        answer.append(parts.TextPart(message.content))
    for call in message.tool_calls or ():
        answer.append(parts.ToolCallPart(call.name, call.args, call.id, **signed.get(call.id, {})))
    return answer


def _from_library(response: parts.ModelResponse) -> ModelAnswer:
    answer = ModelAnswer(tokens_in=response.usage.input_tokens, tokens_out=response.usage.output_tokens)
    reasoning: list[dict[str, Any]] = []
    for part in response.parts:
        if isinstance(part, parts.TextPart):
            answer.text += part.content
        elif isinstance(part, parts.ThinkingPart):
            reasoning.append({name: getattr(part, name) for name in _REASONING_FIELDS})
        elif isinstance(part, parts.ToolCallPart):
            answer.tool_calls.append(ToolCall(part.tool_call_id, part.tool_name, part.args))
            if part.provider_details:  # Some providers hang their reasoning's signature on the call.
                signature = {"provider_name": part.provider_name, "provider_details": part.provider_details}
                reasoning.append({"call_id": part.tool_call_id, **signature})
    answer.reasoning = tuple(reasoning) or None
    return answer
