"""Our `Model` for a real provider: all that is the same whichever way the request travels."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol, cast

from pydantic_ai.settings import ModelSettings

from aw_runtime.core.history import tokens, tokens_in, tokens_of
from aw_runtime.core.messages import BadRequest, ModelAnswer, ModelError, ModelRequest
from aw_runtime.core.values import clean
from aw_runtime.engine.breaker import Breaker
from aw_runtime.providers.errors import Filtered, blaming_files
from aw_runtime.providers.fitting import Fitter, Needs
from aw_runtime.providers.shaping import alternating, only_own, plainer, with_accepted_ids

_OF_ONE_ANSWER = re.compile("json_validate_failed|tool_use_failed|failed_generation")
"""The server refused what its model wrote this time, and not the schema."""


class Route(Protocol):
    """One of a provider's APIs."""

    system: str
    """The provider's name, as reasoning blocks have it."""
    settings: ModelSettings
    """Read for each request, so a setting that the server refuses can be removed."""
    alternates: bool
    """Its servers may want roles to alternate."""

    def takes(self, request: ModelRequest) -> bool: ...

    async def complete(self, request: ModelRequest, on_text: Callable[[str], None] | None) -> ModelAnswer: ...

    async def aclose(self) -> None: ...


class ProviderModel:
    def __init__(
        self, routes: list[Route], origin: str, breaker: Breaker, short_ids: bool, needs: Needs
    ) -> None:
        self._routes, self.breaker, self.fitter = routes, breaker, Fitter(needs)
        self._origin, self._short_ids = origin, short_ids

    async def complete(self, request: ModelRequest, on_text: Callable[[str], None] | None) -> ModelAnswer:
        """A request that is refused is sent again in a plainer form, for as long as there is one."""
        fitter = first = self.fitter
        lasting = True
        if on_text and fitter.wraps(request):
            on_text = _silent(on_text)
        while True:
            sent = fitter.fit(request)
            try:
                answer = await self._send(sent, on_text)
                break
            except Filtered:
                return ModelAnswer(stop="refusal")
            except BadRequest as refusal:
                if other := fitter.after(str(refusal), sent):
                    fitter, lasting = other, lasting and not _OF_ONE_ANSWER.search(str(refusal))
                elif messages := plainer(request.messages):
                    request = replace(request, messages=messages)
                else:
                    raise
        if fitter is not first and lasting:
            self.fitter = fitter
        if not (answer.tokens_in or answer.tokens_out):
            _estimate(request, answer)
        fitter.restore(request, answer)
        return answer

    def route_for(self, request: ModelRequest) -> Route:
        """The first that takes it, or else the last."""
        return next((route for route in self._routes if route.takes(request)), self._routes[-1])

    async def aclose(self) -> None:
        for route in self._routes:
            await route.aclose()

    async def _send(self, request: ModelRequest, on_text: Callable[[str], None] | None) -> ModelAnswer:
        route = self.route_for(request)
        shaped = with_accepted_ids(only_own(request.messages, self._origin, route.system), self._short_ids)
        shaped = alternating(shaped) if route.alternates else shaped
        sends_cache_options = "openai_prompt_cache_options" in route.settings
        try:
            return await route.complete(replace(request, messages=shaped), on_text)
        except ModelError as error:
            if sends_cache_options and isinstance(error, BadRequest) and "prompt_cache_options" in str(error):
                cast(dict[str, Any], route.settings).pop("openai_prompt_cache_options", None)
            elif self.route_for(request) is route:  # Otherwise the error sent us to another route.
                raise blaming_files(error, shaped) from None
        return await self._send(request, on_text)


def _silent(on_text: Callable[[str], None]) -> Callable[[str], None]:
    return lambda _: on_text("")


def _estimate(request: ModelRequest, answer: ModelAnswer) -> None:
    said = [replace(message, reasoning=None, parts=None) for message in request.messages]
    answer.tokens_in = tokens([request.system_prompt, request.tools, request.output_schema]) + tokens_in(said)
    thought = "".join(block.get("content") or "" for block in answer.reasoning or ())
    calls = "".join(f"{call.name}{call.args}" for call in answer.tool_calls)
    answer.tokens_out = tokens_of(clean(thought + answer.text + calls)) + 1
    answer.estimated = True
