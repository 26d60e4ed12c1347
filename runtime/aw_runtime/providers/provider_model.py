"""Our `Model` for a real provider: all that is the same whichever way the request travels."""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from aw_runtime.core.history import tokens, tokens_in, tokens_of
from aw_runtime.core.messages import BadRequest, Message, ModelAnswer, ModelError, ModelRequest
from aw_runtime.core.values import clean
from aw_runtime.engine.breaker import Breaker
from aw_runtime.providers import output_root
from aw_runtime.providers.errors import Filtered
from aw_runtime.providers.shaping import alternating, only_own, plainer, with_accepted_ids


class Route(Protocol):
    """One of a provider's APIs."""

    system: str
    """The provider's name, as reasoning blocks have it."""
    alternates: bool
    """Its servers may want roles to alternate."""

    def takes(self, request: ModelRequest) -> bool: ...

    async def complete(self, request: ModelRequest, on_text: Callable[[str], None] | None) -> ModelAnswer: ...

    async def aclose(self) -> None: ...


class ProviderModel:
    def __init__(self, routes: list[Route], origin: str, breaker: Breaker, short_ids: bool) -> None:
        self._routes, self.breaker = routes, breaker
        self._origin, self._short_ids = origin, short_ids

    async def complete(self, request: ModelRequest, on_text: Callable[[str], None] | None) -> ModelAnswer:
        wraps = output_root.needs_wrapping(request.output_schema)
        if wraps:
            request = replace(request, output_schema=output_root.wrapped(request.output_schema or {}))
            on_text = on_text and _silent(on_text)
        try:
            try:
                answer = await self._send(request, request.messages, on_text)
            except BadRequest:
                if (messages := plainer(request.messages)) is None:
                    raise
                answer = await self._send(request, messages, on_text)
        except Filtered:
            return ModelAnswer(stop="refusal")
        if not (answer.tokens_in or answer.tokens_out):
            _estimate(request, answer)
        if wraps and not answer.tool_calls:
            answer.text = output_root.unwrapped(answer.text)
        return answer

    def route_for(self, request: ModelRequest) -> Route:
        """The first that takes it, or else the last."""
        return next((route for route in self._routes if route.takes(request)), self._routes[-1])

    async def aclose(self) -> None:
        for route in self._routes:
            await route.aclose()

    async def _send(
        self, request: ModelRequest, messages: list[Message], on_text: Callable[[str], None] | None
    ) -> ModelAnswer:
        route = self.route_for(request)
        shaped = with_accepted_ids(only_own(messages, self._origin, route.system), self._short_ids)
        shaped = alternating(shaped) if route.alternates else shaped
        try:
            return await route.complete(replace(request, messages=shaped), on_text)
        except ModelError:
            if self.route_for(request) is route:
                raise
        return await self._send(request, messages, on_text)  # The route has learnt that it can't take this.


def _silent(on_text: Callable[[str], None]) -> Callable[[str], None]:
    return lambda _: on_text("")


def _estimate(request: ModelRequest, answer: ModelAnswer) -> None:
    said = [replace(message, reasoning=None, parts=None) for message in request.messages]
    answer.tokens_in = tokens([request.system_prompt, request.tools, request.output_schema]) + tokens_in(said)
    thought = "".join(block.get("content") or "" for block in answer.reasoning or ())
    calls = "".join(f"{call.name}{call.args}" for call in answer.tool_calls)
    answer.tokens_out = tokens_of(clean(thought + answer.text + calls)) + 1
    answer.estimated = True
