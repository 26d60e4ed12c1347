"""Remembers that an endpoint, model and key keep failing, so that turns go straight to a fallback."""

import time
from weakref import WeakValueDictionary

from aw_runtime.engine.traffic import Traffic

FAILURES = 3
FIRST_REST, LONGEST_REST = 5, 60


class Breaker:
    _shared: "WeakValueDictionary[object, Breaker]" = WeakValueDictionary()

    @classmethod
    def of(cls, endpoint: str, model: str, key: str | None) -> "Breaker":
        """The breaker that all of this process's agents share for an endpoint, model and key."""
        return cls._shared.setdefault((endpoint, model, key), cls())

    def __init__(self) -> None:
        self.traffic = Traffic()
        self._failures = 0
        self._rest: float = FIRST_REST
        self._next_try = 0.0

    @property
    def failing(self) -> bool:
        return self._failures >= FAILURES

    def allows(self) -> bool:
        """Whether to make a call. A failing model gets one after each rest, and each rest is longer than the last."""
        if not self.failing:
            return True
        if time.monotonic() < self._next_try:
            return False
        self._rest = min(self._rest * 2, LONGEST_REST)
        self._next_try = time.monotonic() + self._rest
        return True

    def note(self, worked: bool) -> None:
        """Note that a model call was answered, or else that it has moved on to other models or to waiting."""
        self._failures = 0 if worked else self._failures + 1
        if self._failures == FAILURES:
            self._rest, self._next_try = FIRST_REST, time.monotonic() + FIRST_REST
