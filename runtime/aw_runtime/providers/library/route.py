"""Sends a request with `pydantic_ai.direct`."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import aiohttp
import httpx2
from anyio.to_thread import current_default_thread_limiter
from pydantic_ai import exceptions as errors
from pydantic_ai import messages as parts
from pydantic_ai.direct import model_request, model_request_stream
from pydantic_ai.models import Model
from pydantic_ai.settings import ModelSettings

from aw_runtime.core.messages import ModelAnswer, ModelError, ModelRequest
from aw_runtime.providers.errors import ABORTED, Filtered, ended_early, provider_error
from aw_runtime.providers.library.messages import Translator, answer_of
from aw_runtime.providers.pacing import pacing
from aw_runtime.providers.parameters import ToolsetCache, parameters_of

_USUAL_STATUS = {
    errors.ModelQuotaExceededError: 402,
    errors.ModelAuthenticationError: 403,
    errors.ModelNotFoundError: 404,
    errors.ModelContextWindowExceededError: 413,
    errors.ModelRateLimitError: 429,
    errors.ModelUnavailableError: 503,
    errors.ModelServerError: 500,
}
"""The status that stands for each kind of error that Pydantic AI recognises."""


class LibraryRoute:
    def __init__(self, model: Model, settings: ModelSettings) -> None:
        self.model, self.system, self.settings = model, model.system, settings
        # Classes are compared by name, since importing each needs its SDK to be installed.
        kinds = {kind.__name__ for kind in type(model).__mro__}
        responses, anthropic = "OpenAIResponsesModel" in kinds, "AnthropicModel" in kinds
        self.alternates = not (responses or anthropic)
        self._is_bedrock = "BedrockConverseModel" in kinds
        self._translator = Translator(
            system=model.system,
            links_reasoning=responses,
            fetches_urls=responses or (anthropic and model.system == "anthropic"),
            marks_errors=anthropic or self._is_bedrock or "GoogleModel" in kinds,
            marks_cache=bool(settings.get("cache")) and (anthropic or self._is_bedrock),
        )
        self._parameters = ToolsetCache(lambda request: parameters_of(request, model))
        _ = model.profile  # The profile is built on first use. Build it now, while we are off the event loop.

    def takes(self, request: ModelRequest) -> bool:
        return True

    async def complete(self, request: ModelRequest, on_text: Callable[[str], None] | None) -> ModelAnswer:
        with _one_more_thread() if self._is_bedrock else nullcontext():
            return await self._send(request, on_text)

    async def _send(self, request: ModelRequest, on_text: Callable[[str], None] | None) -> ModelAnswer:
        messages = self._translator.messages(request)
        options: dict[str, Any] = {
            "model_settings": self.settings,
            "model_request_parameters": self._parameters.get(request),
            "instrument": False,
        }
        try:
            if on_text is None:
                response = await model_request(self.model, messages, **options)
            else:
                with pacing() as pacer:
                    async with model_request_stream(self.model, messages, **options) as stream:
                        async for event in stream:
                            on_text(text := _text_of(event))
                            pacer.may_hold |= bool(text)
                response = stream.get()
        except errors.ModelAPIError as error:
            raise _model_error(error) from None
        except errors.ContentFilterError as error:
            raise Filtered(str(error)) from None
        except (errors.UnexpectedModelBehavior, httpx2.TransportError, aiohttp.ClientError, OSError) as error:
            raise ModelError(f"{type(error).__name__}: {error}", retryable=True) from None
        # Pydantic AI calls most providers' streams complete once they close. Only a finish reason shows the end.
        reason = (response.provider_details or {}).get("finish_reason")
        unfinished = on_text and not (response.finish_reason or reason)
        if (
            response.state != "complete"
            or response.finish_reason == "error"
            or reason in ABORTED
            or unfinished
        ):
            raise ended_early()
        return answer_of(response)

    async def aclose(self) -> None:
        if close := getattr(getattr(self.model, "client", None), "close", None):
            closing = close()
            if hasattr(closing, "__await__"):
                await closing


@contextmanager
def _one_more_thread() -> Iterator[None]:
    """Raise anyio's limit of 40 threads by one for a call, since boto3 blocks a thread for each."""
    limiter = current_default_thread_limiter()
    limiter.total_tokens += 1
    try:
        yield
    finally:
        limiter.total_tokens -= 1


def _model_error(error: errors.ModelAPIError) -> ModelError:
    cause: BaseException | None = error
    while cause and not isinstance(cause, aiohttp.ClientConnectorError):
        cause = cause.__cause__
    if cause:  # The transport calls every failure to connect a timeout.
        return ModelError(f"can't connect to the provider: {cause}", retryable=True)
    body = error.body or f"{type(error).__name__}: {error} ({error.provider_error_code})"
    body = body if isinstance(body, str) else json.dumps(body, default=str, ensure_ascii=False)
    status = error.status_code if isinstance(error, errors.ModelHTTPError) else None
    read_as = next((usual for kind, usual in _USUAL_STATUS.items() if isinstance(error, kind)), None)
    if not (status or read_as) and isinstance(error, errors.ModelRequestRejectedError):
        read_as = 400
    return provider_error(status, body, error.retry_after, read_as=read_as)


def _text_of(event: parts.ModelResponseStreamEvent) -> str:
    if isinstance(event, parts.PartDeltaEvent):
        return event.delta.content_delta if isinstance(event.delta, parts.TextPartDelta) else ""
    if isinstance(event, parts.PartStartEvent) and isinstance(event.part, parts.TextPart):
        return event.part.content
    return ""
