"""Gets an answer to one request: with retries, then from each fallback, and last by waiting for a provider."""

import asyncio
import math
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from aw_runtime.core.events import Stopped, Usage
from aw_runtime.core.messages import (
    BadFile,
    BadRequest,
    ContextTooLong,
    FileTooLarge,
    Model,
    ModelAnswer,
    ModelError,
    ModelRequest,
    Overloaded,
)
from aw_runtime.core.progress import Progress
from aw_runtime.core.spec import Llm
from aw_runtime.core.state import State
from aw_runtime.core.stops import Stop
from aw_runtime.core.values import clean
from aw_runtime.engine.attachments import Files, with_files
from aw_runtime.engine.breaker import Breaker
from aw_runtime.engine.clock import Seat, TurnClock
from aw_runtime.engine.deltas import Deltas, Notify
from aw_runtime.engine.faults import describe, scrub
from aw_runtime.engine.pricing import cost_usd
from aw_runtime.engine.provider_line import wait_for_any
from aw_runtime.engine.resources import Resources
from aw_runtime.engine.timeouts import Timeout
from aw_runtime.engine.traffic import LONGEST_PAUSE, Failure, Permit, Traffic

MAX_BACKOFF = 30
_CUT_SHORT_SECONDS = 1
OVERLOAD_FACTOR = 16
UNATTENDED_WAIT = 3600
"""How long a turn that nobody awaits outlasts an outage."""
PROVIDER_FAILED = "The assistant is unavailable right now. Please try again later."
_ABOUT_A_FILE: dict[type, str] = {
    FileTooLarge: "An attached picture or document is too large for the assistant. Please send a smaller one.",
    BadFile: "The assistant can't read an attached picture or document. Please send it in another form.",
}
_OTHER_FAILURES_SECONDS = 0.25
"""How long a call with no attempts left waits to see whether other turns' calls fail too."""


@dataclass(slots=True, eq=False)
class _Choice:
    """A model that the agent may use, and how this call has fared with it."""

    llm: Llm | None
    model: Model
    attempts: int = 0
    spent: int = 0
    """How many attempts failed while other turns' calls didn't. Only these count against `llm_retry_attempts`."""
    failure: ModelError | None = None
    detail: str = ""
    _breaker: Breaker | None = None
    _own_traffic: Traffic = field(default_factory=Traffic)

    @property
    def breaker(self) -> Breaker | None:
        """The model's breaker. A user's own model has none, nor has one with a tenant's key before its first call."""
        self._breaker = self._breaker or getattr(self.model, "breaker", None)
        return self._breaker

    @property
    def traffic(self) -> Traffic:
        return breaker.traffic if (breaker := self.breaker) else self._own_traffic


class _NoResponse(ModelError):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"llm.timeout: nothing came for {seconds:.3g} s", retryable=True)
        self.seconds = seconds


class _CutShort(_NoResponse):
    """The turn had too little time to wait for an answer, which tells other turns nothing about the provider."""


@dataclass(frozen=True, slots=True)
class CallServices:
    """What a turn gives each of its model calls."""

    notify: Notify
    clock: TurnClock
    seat: Seat
    files: Files | None


class Attempts:
    """The attempts of a model call, which has until the turn's end, or until `ends` in loop time if that is sooner."""

    def __init__(
        self, state: State, resources: Resources, services: CallServices, stream: bool, ends: float = math.inf
    ) -> None:
        spec = self._spec = state.spec
        self._services, self._clock, self._stream, self._ends = services, services.clock, stream, ends
        self._state, self._redactor = state, resources.toolkit.redactor
        self._deltas: Deltas | None = None
        self._began, self._waited = time.monotonic(), 0.0
        self._lane = state.start.tenant, services.seat.unattended, state.iterations > 0
        """Calls that differ in any of these take turns, so that none waits behind all the rest."""
        self._patience = spec.limits.provider_wait
        if self._patience and services.seat.unattended:
            self._patience = max(self._patience, UNATTENDED_WAIT)
        self._choice = _Choice(spec.llm, resources.model)
        self._chain = [self._choice]
        if resources.fallbacks and spec.llm:
            self._chain += map(_Choice, spec.llm.fallbacks or (), resources.fallbacks)
            self._choices = _failing_models_last(self._chain)
            self._choice = next(self._choices)
        self._tried, self._usable = [self._choice], [self._choice]
        """The models that the call has tried, and the models among them that it hasn't given up on."""

    @property
    def origin(self) -> str:
        """The `origin` of the model that is being asked, or that answered."""
        return self._choice.llm.origin if self._choice.llm else ""

    @property
    def why_a_fallback(self) -> str | None:
        return self._failures([choice for choice in self._tried if choice is not self._choice]) or None

    def usage(self, answer: ModelAnswer) -> Usage:
        llm = self._choice.llm
        return Usage(
            answer.tokens_in,
            answer.tokens_out,
            cost_usd(self._spec, llm, answer),
            int((time.monotonic() - self._began) * 1000),
            answer.tokens_cached,
            answer.estimated,
            llm.model or llm.provider if llm and llm is not self._spec.llm else None,
            int(self._waited * 1000),
        )

    def correct_deltas(self, text: str) -> None:
        """Send whatever makes the streamed deltas add up to `text`."""
        if self._stream and self._deltas:
            self._deltas.finish(text)

    async def answer(self, request: ModelRequest) -> ModelAnswer:
        """Get an answer. Raises Stop, or ContextTooLong, after which the same model can be asked something shorter."""
        choices, delay = [self._choice], 0.0
        try:
            while permit := await self._permit(choices, delay):
                if isinstance(outcome := await self._ask(request, permit), ModelAnswer):
                    return outcome
                choices, delay = await self._after_failure(outcome, permit)
        finally:
            for choice in self._tried:
                choice.traffic.leave(self)
        raise self._final_failure()

    async def _permit(self, choices: list[_Choice], delay: float) -> Permit | None:
        """Wait for a permit to call one of these models, and choose that model.

        None if no model is worth waiting for.
        """
        if delay:
            with self._waiting():
                await asyncio.sleep(delay)
        while choices:
            traffics, now = [choice.traffic for choice in choices], time.monotonic()
            ready = [each for each in traffics if each.is_open(now) or (each.down and not self._patience)]
            if not ready and self._untried:
                self._choice.detail = self._choice.detail or f"passed over as {traffics[0].cause}"
                choices = self._move_on()
                continue
            if not ready and choices != self._usable:
                choices = [*self._usable]
                continue
            permit = ready[0].begin(now) if ready else await self._wait_in_line(traffics)
            if permit and await self._take_seat(permit):
                self._choice, self._clock.waiting_for = choices[traffics.index(permit.traffic)], None
                return permit
            if not permit and self._patience:
                break
        return None

    async def _wait_in_line(self, traffics: list[Traffic]) -> Permit | None:
        with self._waiting():
            fresh = not any(choice.attempts for choice in self._tried)
            return await wait_for_any(traffics, self._lane, self._patience, fresh=fresh)

    async def _take_seat(self, permit: Permit) -> bool:
        """Get the turn's slot back. If the provider goes down meanwhile, give the permit up and return False."""
        seated = self._services.seat.held
        try:
            if not seated:
                with self._waiting():
                    await self._services.seat.regain()
                seated = permit.probe or not (permit.traffic.down and self._patience)
        finally:
            if not seated:
                permit.traffic.end(permit)
        return seated

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        """Give up the turn's slot and stop its clock, while it waits for a provider."""
        began, self._clock.waiting_for = time.monotonic(), self._choice.traffic.cause
        self._services.seat.vacate()
        with self._clock.paused():
            yield
        self._waited += time.monotonic() - began

    async def _ask(self, request: ModelRequest, permit: Permit) -> ModelAnswer | ModelError:
        """Make one attempt. The request holds its attachments' bytes only for that long."""
        choice = self._choice
        choice.attempts += 1
        try:
            async with with_files(request, self._services.files, self._state, self._redactor) as whole:
                try:
                    answer = await self._attempt(whole)
                except ContextTooLong:
                    choice.traffic.reached(permit)
                    raise
                except ModelError as error:
                    choice.failure, detail = error, scrub(str(error))
                except Exception as error:
                    choice.failure, detail = ModelError(""), describe(error)
                else:
                    choice.traffic.answered(permit, time.monotonic())
                    if choice.breaker:
                        choice.breaker.note(True)
                    return answer
        finally:
            permit.traffic.end(permit)
        choice.detail = f"{detail} (attempt {choice.attempts})"
        return choice.failure

    async def _after_failure(self, error: ModelError, permit: Permit) -> tuple[list[_Choice], float]:
        """The models to ask next, and the seconds to wait first."""
        choice, failure, now = self._choice, self._classify(error, permit), time.monotonic()
        if failure == "alone":
            choice.spent += 1
            if (delay := self._retry_delay(error)) is not None:
                return [choice], delay
            if error.retryable and choice.traffic.in_flight and self._patience and not self._has_others:
                await asyncio.sleep(_OTHER_FAILURES_SECONDS)
                failure = "together" if choice.traffic.down else failure
        if failure == "alone" or self._has_been_down_too_long(choice):
            self._usable.remove(choice)
        else:
            self._clock.give_back(now - permit.at)
            self._waited += now - permit.at
        if choice.breaker and not isinstance(error, BadRequest | _CutShort):
            choice.breaker.note(False)
        if failure == "limited" and not self._has_others:
            return self._move_on(), min(
                max(error.retry_after or 0, self._backoff(choice.attempts)), LONGEST_PAUSE
            )
        return self._move_on(), 0

    def _classify(self, error: ModelError, permit: Permit) -> Failure:
        traffic = self._choice.traffic
        if isinstance(error, _CutShort):
            return "alone"
        if not error.retryable:
            traffic.reached(permit)
            return "alone"
        failure = traffic.failed(self, permit, error, time.monotonic(), self._patience)
        return "alone" if failure == "together" and not self._patience else failure

    def _move_on(self) -> list[_Choice]:
        """The models to ask now: the next fallback or, after the last, all the models that are worth waiting for."""
        if not self._untried:
            return [*self._usable]
        self._choice = next(self._choices)
        self._tried.append(self._choice)
        self._usable.append(self._choice)
        return [self._choice]

    @property
    def _untried(self) -> int:
        return len(self._chain) - len(self._tried)

    @property
    def _has_others(self) -> bool:
        return bool(self._untried or len(self._usable) > 1)

    @property
    def _another_may_answer(self) -> bool:
        """Whether to save time for another model, which this call hasn't given up on and which isn't known to fail."""
        others = (
            c for c in self._chain if c is not self._choice and (c in self._usable or c not in self._tried)
        )
        return any(not (other.breaker and other.breaker.failing) for other in others)

    @property
    def _time_left(self) -> float:
        return min(self._ends, self._clock.ends) - self._clock.now()

    def _has_been_down_too_long(self, choice: _Choice) -> bool:
        return choice.traffic.down and choice.traffic.down_for(time.monotonic()) >= self._patience > 0

    def _retry_delay(self, error: ModelError) -> float | None:
        """The seconds to wait before retrying a call that failed alone. None if it isn't to be retried."""
        if not error.retryable or self._choice.spent >= self._spec.limits.llm_retry_attempts:
            return None
        overloaded = isinstance(error, Overloaded) and not (self._untried or error.retry_after)
        delay = max(error.retry_after or 0, self._backoff(self._choice.spent, overloaded=overloaded))
        if not self._untried:
            return delay if delay < self._time_left else None
        another_silence = error.seconds if isinstance(error, _NoResponse) else 0
        # Three quarters of the time that is left is kept for the fallbacks.
        return delay if delay + another_silence < self._time_left / 4 else None

    def _backoff(self, failures: int, *, overloaded: bool = False) -> float:
        first = self._spec.limits.llm_retry_backoff / 1000
        seconds: float = first * 2 ** min(failures - 1, 20)
        if overloaded:
            seconds = max(seconds, min(seconds * OVERLOAD_FACTOR, self._time_left / 3))
        return min(seconds, max(MAX_BACKOFF, first)) * random.uniform(0.5, 1)

    def _failures(self, choices: list[_Choice]) -> str:
        several = len(self._tried) > 1
        return "; then ".join(
            choice.detail + (f" from {choice.llm.model}" if several and choice.llm else "")
            for choice in choices
            if choice.detail
        )

    def _final_failure(self) -> Stop:
        for choice in self._usable:  # These models have been down for longer than the turn may wait.
            down = f"its calls have been failing for {choice.traffic.down_for(time.monotonic()):.0f} s"
            choice.detail = f"{choice.detail}, and {down}" if choice.failure else down
        last, self._clock.waiting_for = self._tried[-1], None
        transient = any(not choice.failure or choice.failure.retryable for choice in self._tried)
        of_files = (_ABOUT_A_FILE.get(type(choice.failure)) for choice in self._tried if not transient)
        return Stop(
            Stopped(
                reason="error",
                message=next(
                    filter(None, of_files), self._spec.limits.provider_failure_message or PROVIDER_FAILED
                ),
                transient=transient,
                detail=self._failures(self._tried),
                usage=Usage(waited_ms=int(self._waited * 1000)),
                cause=last.failure.cause if last.failure else last.traffic.cause,
            )
        )

    async def _attempt(self, request: ModelRequest) -> ModelAnswer:
        llm, model, notify = self._choice.llm, self._choice.model, self._services.notify
        notify(Progress("model.started" if request.step >= 0 else "summary.started", llm=llm))
        seconds = (llm and llm.timeout) or (self._time_left / 2 if self._another_may_answer else None)
        if not (seconds or self._stream):
            return await model.complete(request, None)
        loop, redactor = asyncio.get_running_loop(), self._redactor
        deltas = self._deltas = Deltas(notify, redactor.stream() if redactor else None)

        def on_text(text: str) -> None:
            if seconds:
                timer.reschedule(loop.time() + seconds)
            deltas.add(text)

        try:
            async with Timeout.after(seconds or math.inf) as timer:
                answer = await model.complete(request, on_text if self._stream else None)
        except TimeoutError:
            if not timer.expired:
                raise
            hurried = not (llm and llm.timeout) and (seconds or 0) < _CUT_SHORT_SECONDS
            raise (_CutShort if hurried else _NoResponse)(seconds or 0) from None
        if self._stream:
            deltas.finish(redactor.mask(clean(answer.text)) if redactor else clean(answer.text))
        return answer


def _failing_models_last(choices: list[_Choice]) -> Iterator[_Choice]:
    failing = []
    for choice in choices:
        if choice.breaker is None or choice.breaker.allows():
            yield choice
        else:
            failing.append(choice)
    yield from failing
