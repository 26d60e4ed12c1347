"""What a source gives the handler beside a dispatch, and what the stages know of the dispatch as it goes."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from aw_bridge.protocol.frames import Frame
from aw_bridge.protocol.outcomes import Reply
from aw_bridge.worker.slots import Slot
from aw_runtime.core.state import State
from aw_runtime.engine.recorder import Watcher
from aw_serve.dispatch.rules.identity import Dispatch
from aw_serve.dispatch.rules.requesters import Moment
from aw_serve.dispatch.rules.writes import MAYBE, UNTOUCHED, Writes, writes_of


class Work(Protocol):
    """A message or a timer in this replica's hands. It ends with `finish`, `put_back` or `abandon`."""

    slot: Slot
    frame: Frame
    """What a dead letter would keep."""
    early_answer: bytes | None

    @property
    def deliveries(self) -> int: ...

    @property
    def may_be_elsewhere(self) -> bool:
        """Whether another replica may have had this very message, before or meanwhile."""

    def emit(self, event: dict[str, Any]) -> None:
        """Send a live event."""

    def answer_early(self, body: bytes) -> None:
        """Respond now, and go on holding the message. Its outcome will then go only to the results stream."""

    async def answer(self, reply: Reply) -> str | None:
        """Return once NATS has the response and the result, with the reason if the results stream refused that."""

    async def finish(self) -> None: ...

    async def put_back(self, delay: float) -> None: ...

    def abandon(self) -> None: ...


def now() -> float:
    return asyncio.get_running_loop().time()


def moment() -> Moment:
    return Moment(now(), time.time())


class Attempt:
    """A delivery on its way through the stages. `watchers` see the events of its turn."""

    def __init__(self, dispatch: Dispatch, work: Work, watchers: list[Watcher]) -> None:
        self.dispatch, self.work, self.watchers = dispatch, work, watchers
        self._seen = UNTOUCHED

    @property
    def writes(self) -> Writes:
        """What this replica knows of the dispatch's writes, whatever the ledger says."""
        return self._seen | MAYBE if self.dispatch.lost_deliveries else self._seen

    @property
    def unconfirmed_writes(self) -> Writes:
        """The same, for when the ledger can't be asked what other replicas have done with the message."""
        return self.writes | MAYBE if self.work.may_be_elsewhere else self.writes

    def note_writes(self, state: State) -> None:
        self._seen |= writes_of(state)

    def may_have_written_beyond(self, state: State) -> bool:
        """A resume that finds its park in this process's ledger can't have acted in another process."""
        return (self._seen if self.dispatch.resumes else self.writes).beyond(state)

    @contextmanager
    def answering_at(self, when: float, body: Callable[[], bytes]) -> Iterator[None]:
        """If the block lasts until then, answer the caller, and go on with the work."""
        when = math.inf if self.dispatch.expired else when
        timer = asyncio.get_running_loop().call_at(when, lambda: self.work.answer_early(body()))
        try:
            yield
        finally:
            timer.cancel()
