"""What a provider's answers say of its rate limit and its outages, and so when the next call may be made.

Times are in seconds, on one monotonic clock. Nothing here waits: `provider_line.py` does.
"""

import math
from dataclasses import dataclass
from typing import Literal

from aw_runtime.core.messages import Cause, ModelError, RateLimited

FIRST_RATE, LOWEST_RATE, UNLIMITED_RATE = 100, 1, 2000
"""Rates in calls a second. Pacing begins at a provider's first 429, and ends once the rate passes the last."""
SLOWER = 0.93
"""What a 429 multiplies the rate by."""
FASTER = 0.01
"""Each answer adds this to the rate, times the answers since the last 429. About one call in ten is then limited."""
BURST_SECONDS = 0.2
"""Calls may be made this far ahead of their pace."""
PROBE_SECONDS = (0.5, 2, 8)
"""The gap between calls in an outage, by how many of them are still unanswered."""
SHORTEST_LIMIT = 5
"""A rate limit is taken for an outage only if it has let no call through for this long, or for `provider_wait`."""
LONGEST_PAUSE = 60
FORGET_SECONDS = 120

Failure = Literal["limited", "together", "alone"]
"""A call met a rate limit that lets others through, or failed with other turns' calls, or failed by itself."""


@dataclass(frozen=True, slots=True)
class Permit:
    """Permission to make one call. A `probe` finds out whether an outage is over."""

    traffic: "Traffic"
    at: float
    probe: bool
    early: bool
    """The call is made before any has failed, so it may be among those that a rate limit lets through."""


class Traffic:
    """The calls of one process to one endpoint and model, with one key."""

    def __init__(self) -> None:
        self.down = False
        self.cause: Cause = "unavailable"
        """Why the latest call failed."""
        self.waiting = self.in_flight = 0
        self.waiting_fresh = 0
        """How many of the waiting calls have yet to make an attempt."""
        self.last_failure_began = -math.inf
        """When the latest call to have failed was made."""
        self._rate, self._answers = math.inf, 0
        self._next_at = self._slowed_at = self._paused_until = self._probed_at = -math.inf
        self._answered_at = self._failed_at = -math.inf
        self._failing_since = math.inf
        self._failing: dict[object, float] = {}
        """The model calls that are still trying, and when each last failed."""
        self._probes = self._early_calls = 0

    def down_for(self, now: float) -> float:
        return now - self._failing_since if self.down else 0

    def is_open(self, now: float) -> bool:
        """Whether a call may be made at once, and would overtake none that waits for its turn."""
        self._forget_old_failures(now)
        unhindered = self._rate == math.inf and not self.down
        return unhindered or (not self.waiting and self.opens_in(now) <= 0)

    def opens_in(self, now: float) -> float:
        gap = PROBE_SECONDS[min(self._probes, len(PROBE_SECONDS) - 1)]
        due = self._probed_at + gap if self.down else self._next_at - BURST_SECONDS
        return max(due, self._paused_until) - now

    def begin(self, now: float) -> Permit:
        self.in_flight += 1
        self._next_at = max(self._next_at, now) + 1 / self._rate
        if self.down:
            self._probes, self._probed_at = self._probes + 1, now
        self._early_calls += (early := self._failing_since == math.inf)
        return Permit(self, now, self.down, early)

    def end(self, permit: Permit) -> None:
        self.in_flight -= 1
        self._probes -= permit.probe
        self._early_calls -= permit.early

    def answered(self, permit: Permit, now: float) -> None:
        self.reached(permit)
        self._answered_at, self._paused_until, self._answers = now, -math.inf, self._answers + 1
        self._rate += min(1, FASTER * self._answers)
        if self._rate > UNLIMITED_RATE:
            self._rate = math.inf

    def reached(self, permit: Permit) -> None:
        """The provider has answered or refused a call, so an outage is over.

        A call that failed after this one was made still counts as failing, so one more failure begins a new outage.
        """
        self.down, self._failing_since = False, math.inf
        self._failing = {caller: at for caller, at in self._failing.items() if at > permit.at}

    def failed(
        self, caller: object, permit: Permit, error: ModelError, now: float, patience: float
    ) -> Failure:
        """Note an error that may pass, and classify it. `patience` is the caller's `provider_wait`."""
        self.cause, self._failed_at = error.cause, now
        self.last_failure_began = max(self.last_failure_began, permit.at)
        self._failing_since = min(self._failing_since, now)
        limited = isinstance(error, RateLimited)
        if limited:
            self._slow_down(permit, now)
        if error.retry_after and (self.down or self._rate == LOWEST_RATE):
            self._paused_until = now + min(error.retry_after, LONGEST_PAUSE)
        may_be_answering = self._early_calls and not (self._failing or self.down)
        if limited and (may_be_answering or now < self._answered_at + max(patience, SHORTEST_LIMIT)):
            return "limited"
        self._failing[caller] = now
        if len(self._failing) > 1 and not self.down:
            self.down, self._probed_at = True, now
        return "together" if self.down else "alone"

    def leave(self, caller: object) -> None:
        """Forget a model call that has its answer, or has given up."""
        self._failing.pop(caller, None)

    def _slow_down(self, permit: Permit, now: float) -> None:
        """Lower the rate, unless this call was already on its way when the rate was last lowered."""
        self._answers = 0
        if permit.at > self._slowed_at:
            slower = FIRST_RATE if self._rate == math.inf else self._rate * SLOWER
            self._rate, self._slowed_at = max(LOWEST_RATE, slower), now

    def _forget_old_failures(self, now: float) -> None:
        """After a quiet spell, a failure begins a new outage, and the limit is found out anew."""
        if now > self._failed_at + FORGET_SECONDS and not (self.waiting or self._probes):
            self.down, self._failing_since, self._rate, self._failed_at = False, math.inf, math.inf, math.inf
