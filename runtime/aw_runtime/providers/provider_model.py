"""The `Model` for a real provider. It does the work that is the same for every API, and a `Route` does the rest."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol, cast

from pydantic_ai.settings import ModelSettings

from aw_runtime.core.history import tokens, tokens_in, tokens_of
from aw_runtime.core.messages import BadRequest, ModelAnswer, ModelError, ModelRequest
from aw_runtime.core.values import clean
from aw_runtime.engine.breaker import Breaker
from aw_runtime.providers.errors import Filtered, as_file_error
from aw_runtime.providers.fitting import Fitter, ModelLimits
from aw_runtime.providers.shaping import (
    alternating,
    with_accepted_ids,
    without_earlier_extras,
    without_foreign_reasoning,
)

_BAD_GENERATION = re.compile("json_validate_failed|tool_use_failed|failed_generation")
"""Errors about one answer that the model wrote. They don't show that the server refuses the schema itself."""


class Route(Protocol):
    """A client for one of a provider's APIs."""

    system: str
    """The provider's name, as reasoning blocks have it."""
    settings: ModelSettings
    """Read for each request, so a setting that the server refuses can be removed."""
    alternates: bool
    """Some servers of this API need user and assistant messages to alternate."""

    def takes(self, request: ModelRequest) -> bool: ...

    async def complete(self, request: ModelRequest, on_text: Callable[[str], None] | None) -> ModelAnswer: ...

    async def aclose(self) -> None: ...


class ProviderModel:
    def __init__(
        self, routes: list[Route], origin: str, breaker: Breaker, short_ids: bool, limits: ModelLimits
    ) -> None:
        self._routes, self.breaker, self.fitter = routes, breaker, Fitter(limits)
        self._origin, self._short_ids = origin, short_ids

    async def complete(self, request: ModelRequest, on_text: Callable[[str], None] | None) -> ModelAnswer:
        """Ask the model.

        If the server refuses the request, simplify it and try again, until nothing is left to drop.
        """
        fitter = first = self.fitter
        keep_fitter = True
        if on_text and fitter.wraps(request):
            on_text = _without_text(on_text)
        while True:
            sent = fitter.fit(request)
            try:
                answer = await self._send(sent, on_text)
                break
            except Filtered:
                return ModelAnswer(stop="refusal")
            except BadRequest as refusal:
                if other := fitter.after(str(refusal), sent):
                    fitter, keep_fitter = other, keep_fitter and not _BAD_GENERATION.search(str(refusal))
                elif messages := without_earlier_extras(request.messages):
                    request = replace(request, messages=messages)
                else:
                    raise
        if fitter is not first and keep_fitter:
            self.fitter = fitter
        if not (answer.tokens_in or answer.tokens_out):
            _estimate_usage(request, answer)
        fitter.restore(request, answer)
        return answer

    def route_for(self, request: ModelRequest) -> Route:
        """The first route that takes the request, or else the last route."""
        return next((route for route in self._routes if route.takes(request)), self._routes[-1])

    async def aclose(self) -> None:
        for route in self._routes:
            await route.aclose()

    async def _send(self, request: ModelRequest, on_text: Callable[[str], None] | None) -> ModelAnswer:
        route = self.route_for(request)
        shaped = with_accepted_ids(
            without_foreign_reasoning(request.messages, self._origin, route.system), self._short_ids
        )
        shaped = alternating(shaped) if route.alternates else shaped
        sends_cache_options = "openai_prompt_cache_options" in route.settings
        try:
            return await route.complete(replace(request, messages=shaped), on_text)
        except ModelError as error:
            if sends_cache_options and isinstance(error, BadRequest) and "prompt_cache_options" in str(error):
                cast(dict[str, Any], route.settings).pop("openai_prompt_cache_options", None)
            elif self.route_for(request) is route:  # Otherwise the error sent us to another route.
                raise as_file_error(error, shaped) from None
        return await self._send(request, on_text)


def _without_text(on_text: Callable[[str], None]) -> Callable[[str], None]:
    """A callback that reports progress but no text, since a wrapped reply isn't what the caller will get."""
    return lambda _: on_text("")


def _estimate_usage(request: ModelRequest, answer: ModelAnswer) -> None:
    """Fill in the token counts for a server that reported none."""
    said = [replace(message, reasoning=None, parts=None) for message in request.messages]
    answer.tokens_in = tokens([request.system_prompt, request.tools, request.output_schema]) + tokens_in(said)
    thought = "".join(block.get("content") or "" for block in answer.reasoning or ())
    calls = "".join(f"{call.name}{call.args}" for call in answer.tool_calls)
    answer.tokens_out = tokens_of(clean(thought + answer.text + calls)) + 1
    answer.estimated = True
