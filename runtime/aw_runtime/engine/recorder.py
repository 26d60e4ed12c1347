"""Records a run's events: stamps each one, adds it to the journal, shows it to the watchers and applies it."""

import os
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from aw_runtime.core.events import (
    FORMAT,
    Answered,
    Ended,
    Event,
    Parked,
    Recovered,
    Resumed,
    Started,
    Upgraded,
)
from aw_runtime.core.fold import apply, start
from aw_runtime.core.history import History, is_with_human
from aw_runtime.core.keys import user_of
from aw_runtime.core.parks import expires_at
from aw_runtime.core.progress import Progress
from aw_runtime.core.spec import Effect
from aw_runtime.core.state import State
from aw_runtime.engine.clock import TurnClock

_FREE_FLUSH_SECONDS = 0.05
_NO_LEDGER = "blocked: the ledger is away, so only tools that read may run"

Watcher = Callable[[Event | Progress, State], None]
"""A watcher sees each event just before it is applied, and must not block or raise."""


class Journal(Protocol):
    def append(self, event: Event) -> None:
        """Note an event, to be stored by the next flush."""

    async def flush(self, state: State) -> bool:
        """Store the events, and return whether that worked. An exception ends `Turn.run` with the run unfinished."""


def this_replica() -> str:
    return f"{socket.gethostname()} (pid {os.getpid()})"


def open_run(started: Started, journal: Journal, history: History = ()) -> State:
    """Begin a run, which takes over what the session's last turn left."""
    spec, started.at = started.spec, time.time()
    if history:
        started.unsettled = history[-1].unsettled
        if (by := history[-1].superseded_by) and (started.dispatch or started.run_id).endswith(by):
            started.cancelled_run = history[-1].run_id
    started.with_human = not started.act and is_with_human(history)
    started.user = started.user or user_of(started.tenant, started.env, started.input)
    state = start(started)
    if spec.redact:
        # Redacting may need the pack's code, so the turn does it, and only then is the run recorded.
        state.unredacted = replace(started)
        started.text, started.input, started.attachments = "", None, ()
    else:
        journal.append(started)
    return state


class Recorder:
    def __init__(
        self,
        state: State,
        journal: Journal,
        watchers: Sequence[Watcher],
        clock: TurnClock,
        park_seconds: float | None,
    ) -> None:
        self.state, self._journal, self._watchers = state, journal, watchers
        self._clock, self._park_seconds = clock, park_seconds
        self.count = 0
        """How many events this recorder has recorded."""
        self.forbidden: dict[Effect, str] = {}
        """The effects that no call may have from now on, each with the reason that the model is given."""
        self._flushed = False
        self._held_back: list[Event] = []

    def record(self, event: Event) -> None:
        self._stamp(event)
        if self.state.format < FORMAT:
            self._journal.append(upgraded := Upgraded(at=event.at))
            apply(self.state, upgraded)
        if not self.state.unredacted:
            self._journal.append(event)
        else:
            self._held_back.append(event)
            if isinstance(event, Ended):
                self.record_start()
        self.count, self._flushed = self.count + 1, False
        self.notify(event)
        apply(self.state, event)

    def record_start(self) -> None:
        """Record the events that were held back for redaction. A run that has ended first is stored with no text."""
        self.state.unredacted = None
        for event in (self.state.start, *self._held_back):
            self._journal.append(event)

    def notify(self, event: Event | Progress) -> None:
        for watch in self._watchers:
            watch(event, self.state)

    async def flush(self) -> None:
        """Store the events so far, or else forbid effects. Waiting for an absent ledger isn't the agent's time."""
        if not self._flushed:
            with self._clock.paused(after=_FREE_FLUSH_SECONDS):
                self._flushed = await self._journal.flush(self.state)
            if not self._flushed:
                self.forbidden.update({"idempotent": _NO_LEDGER, "write": _NO_LEDGER})

    def _stamp(self, event: Event) -> None:
        """Add what the planner can't give, since it has no clock and no random source."""
        event.at = time.time()
        if isinstance(event, Parked):
            event.expires_at = expires_at(self.state, event.at, self._park_seconds)
        elif isinstance(event, Answered | Resumed | Recovered) and not self.state.secret:
            has_calls = self.state.batch or (isinstance(event, Answered) and event.calls)
            event.secret = secrets.token_hex(16) if has_calls else None
