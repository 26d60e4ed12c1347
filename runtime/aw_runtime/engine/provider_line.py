"""Where model calls wait for a provider that is limiting them, or is down."""

import asyncio
import time
from collections.abc import Hashable, Sequence
from weakref import WeakValueDictionary

from aw_runtime.engine.traffic import PROBE_SECONDS, Permit, Traffic

_POLL_SECONDS = 0.05
_LAST_CHANCE_SECONDS = PROBE_SECONDS + 0.1
"""A call that comes when its patience has already run out waits for one probe, in case the provider is back."""

_locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()


async def wait_for_any(traffics: Sequence[Traffic], lane: Hashable, patience: float) -> Permit | None:
    """A permit of the first to open. None once all have been down for `patience` seconds.

    Calls of one `lane` go in order, and the lanes take turns: only the first of each is in the common line.
    """
    loop = asyncio.get_running_loop()
    watch: asyncio.TimerHandle

    def check_patience() -> None:
        nonlocal watch
        now = time.monotonic()
        left = max(patience - each.down_for(now) if each.down else max(patience, 1) for each in traffics)
        if left > 0:
            watch = loop.call_later(left, check_patience)
        else:
            limit.reschedule(0)

    watch = loop.call_later(_LAST_CHANCE_SECONDS, check_patience)
    for each in traffics:
        each.waiting += 1
    try:
        async with asyncio.timeout(None) as limit, _lock(loop, *traffics, lane), _lock(loop, *traffics):
            return await _first_to_open(traffics)
    except TimeoutError:
        return None
    finally:
        watch.cancel()
        for each in traffics:
            each.waiting -= 1


async def _first_to_open(traffics: Sequence[Traffic]) -> Permit:
    while True:
        now = time.monotonic()
        if ready := next((each for each in traffics if each.opens_in(now) <= 0), None):
            return ready.begin(now)
        await asyncio.sleep(min(_POLL_SECONDS, *(each.opens_in(now) for each in traffics)))


def _lock(*key: Hashable) -> asyncio.Lock:
    return _locks.setdefault(key, asyncio.Lock())
