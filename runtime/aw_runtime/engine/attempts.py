"""Gets an answer to one request: with retries, a time limit for each attempt, and then from each fallback."""

import asyncio
import math
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass

from aw_runtime.core.events import Progress, Stop, Stopped, Usage
from aw_runtime.core.messages import (
    BadRequest,
    ContextTooLong,
    Model,
    ModelAnswer,
    ModelError,
    ModelRequest,
    Overloaded,
)
from aw_runtime.core.spec import Llm
from aw_runtime.core.state import State
from aw_runtime.core.values import clean
from aw_runtime.engine.breaker import Breaker
from aw_runtime.engine.deltas import Deltas, Notify
from aw_runtime.engine.faults import describe, scrub
from aw_runtime.engine.pricing import cost_usd
from aw_runtime.engine.resources import Resources
from aw_runtime.engine.timers import Timeout

MAX_BACKOFF = 30
OVERLOAD_FACTOR = 16
PROVIDER_FAILED = "The assistant is unavailable right now. Please try again later."


@dataclass(slots=True)
class _Choice:
    llm: Llm | None
    model: Model

    @property
    def breaker(self) -> Breaker | None:
        return getattr(self.model, "breaker", None)


class _Silence(ModelError):
    pass


class Attempts:
    """Those of one model call. `ends` is in loop time."""

    def __init__(self, state: State, resources: Resources, notify: Notify, stream: bool, ends: float) -> None:
        spec = self._spec = state.spec
        self._notify, self._stream, self._ends = notify, stream, ends
        self._redactor = resources.toolkit.redactor
        self._deltas: Deltas | None = None
        self._began, self._left = time.monotonic(), len(resources.fallbacks)
        self.failures: list[str] = []
        """Of each model that was given up on."""
        self._choice = _Choice(spec.llm, resources.model)
        if resources.fallbacks and spec.llm:
            fallbacks = map(_Choice, spec.llm.fallbacks or (), resources.fallbacks)
            self._choices = _failing_ones_last([self._choice, *fallbacks])
            self._choice = next(self._choices)

    @property
    def origin(self) -> str:
        """Of the model that is being asked, or that answered."""
        return self._choice.llm.origin if self._choice.llm else ""

    def usage(self, answer: ModelAnswer) -> Usage:
        llm = self._choice.llm
        return Usage(
            answer.tokens_in,
            answer.tokens_out,
            cost_usd(self._spec, llm, answer),
            int((time.monotonic() - self._began) * 1000),
            answer.tokens_cached or None,
            answer.estimated or None,
            llm.model or llm.provider if llm and llm is not self._spec.llm else None,
        )

    def retell(self, text: str) -> None:
        """Have the deltas add up to this instead."""
        if self._stream and self._deltas:
            self._deltas.finish(text)

    async def answer(self, request: ModelRequest) -> ModelAnswer:
        """Raises Stop, or ContextTooLong: after that, the same model can be asked something shorter."""
        details, transient = self.failures, False
        while isinstance(outcome := await self._ask(request), ModelError):
            llm = self._choice.llm
            details.append(f"{outcome} from {llm.model}" if llm and (details or self._left) else str(outcome))
            transient |= outcome.retryable
            if not self._left:
                message = self._spec.limits.provider_failure_message or PROVIDER_FAILED
                detail = "; then ".join(details)
                raise Stop(
                    Stopped(
                        reason="error", message=message, transient=transient, detail=detail, usage=Usage()
                    )
                )
            self._choice, self._left = next(self._choices), self._left - 1
        return outcome

    async def _ask(self, request: ModelRequest) -> ModelAnswer | ModelError:
        """One model, as often as is allowed."""
        attempts, breaker = 0, self._choice.breaker
        while True:
            attempts += 1
            try:
                answer = await self._attempt(request)
            except ContextTooLong:
                raise
            except ModelError as error:
                failure, detail = error, scrub(str(error))
            except Exception as error:
                failure, detail = ModelError(""), describe(error)
            else:
                if breaker:
                    breaker.note(True)
                return answer
            if (delay := self._delay(failure, attempts)) is None:
                if breaker and not isinstance(failure, BadRequest):
                    breaker.note(False)
                return ModelError(f"{detail} (attempt {attempts})", retryable=failure.retryable)
            await asyncio.sleep(delay)

    def _delay(self, failure: ModelError, attempts: int) -> float | None:
        """Before the next attempt. None if there is to be none."""
        limits, time_left = self._spec.limits, self._ends - asyncio.get_running_loop().time()
        if not failure.retryable or attempts >= limits.llm_retry_attempts:
            return None
        backoff = limits.llm_retry_backoff / 1000 * 2 ** min(attempts - 1, 20)
        if isinstance(failure, Overloaded) and not (self._left or failure.retry_after):
            backoff = max(backoff, min(backoff * OVERLOAD_FACTOR, time_left / 3))
        backoff = min(backoff, max(MAX_BACKOFF, limits.llm_retry_backoff / 1000))
        delay = max(failure.retry_after or 0, backoff * random.uniform(0.5, 1))
        llm = self._choice.llm
        if not self._left:
            return delay if delay < time_left else None
        another_silence = llm.timeout or 0 if llm and isinstance(failure, _Silence) else 0
        return delay if delay + another_silence < time_left / 4 else None  # The rest is for the fallbacks.

    async def _attempt(self, request: ModelRequest) -> ModelAnswer:
        llm, model = self._choice.llm, self._choice.model
        self._notify(Progress("model.started" if request.step >= 0 else "summary.started", llm=llm))
        seconds = llm.timeout if llm else None
        if not (seconds or self._stream):
            return await model.complete(request, None)
        loop, redactor = asyncio.get_running_loop(), self._redactor
        deltas = self._deltas = Deltas(self._notify, redactor.stream() if redactor else None)

        def on_text(text: str) -> None:
            if seconds:
                timer.reschedule(loop.time() + seconds)
            deltas.add(text)

        try:
            with Timeout(loop, loop.time() + (seconds or math.inf)) as timer:
                answer = await model.complete(request, on_text if self._stream else None)
        except TimeoutError:
            if not timer.expired:
                raise
            raise _Silence(f"llm.timeout: nothing came for {seconds:g} s", retryable=True) from None
        if self._stream:
            deltas.finish(redactor.mask(clean(answer.text)) if redactor else clean(answer.text))
        return answer


def _failing_ones_last(choices: list[_Choice]) -> Iterator[_Choice]:
    failing = []
    for choice in choices:
        if choice.breaker is None or choice.breaker.allows():
            yield choice
        else:
            failing.append(choice)
    yield from failing
