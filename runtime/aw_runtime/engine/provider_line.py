"""Where model calls wait for a provider that is limiting them, or is down."""

import asyncio
import time
from collections.abc import Hashable, Sequence
from weakref import WeakValueDictionary

from aw_runtime.engine.traffic import Permit, Traffic

_POLL_SECONDS = 0.05
_PROBE_PATIENCE = 10
"""Seconds for which a call that comes late in an outage waits for one probe, in case the provider is back."""

_locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()


async def wait_for_any(
    traffics: Sequence[Traffic], lane: Hashable, patience: float, *, fresh: bool
) -> Permit | None:
    """Wait for a permit from the first provider to allow a call. None once all have been down for `patience` seconds.

    Calls of one `lane` go in order, and the lanes take turns. In an outage, `fresh` calls, which have made no
    attempt, are the first to probe: a call that has failed may be at fault itself.
    """
    loop, entered = asyncio.get_running_loop(), time.monotonic()
    watch: asyncio.TimerHandle

    def check_patience() -> None:
        nonlocal watch
        if (left := max(_left_to_wait(each, patience, entered) for each in traffics)) > 0:
            watch = loop.call_later(left, check_patience)
        else:
            limit.reschedule(0)

    watch = loop.call_later(_POLL_SECONDS, check_patience)
    _count(traffics, 1, fresh)
    try:
        line = loop, *traffics, fresh
        async with asyncio.timeout(None) as limit, _lock(*line, lane), _lock(*line):
            return await _first_to_open(traffics, fresh)
    except TimeoutError:
        return None
    finally:
        watch.cancel()
        _count(traffics, -1, fresh)


def _left_to_wait(traffic: Traffic, patience: float, entered: float) -> float:
    """The seconds to wait before checking again, or 0 if the call is to give up on this provider."""
    now = time.monotonic()
    if not traffic.down:
        return max(patience, 1)
    if (left := patience - traffic.down_for(now)) > 0:
        return left
    probed = traffic.last_failure_began > entered or now > entered + _PROBE_PATIENCE
    return 0 if probed or not patience else _POLL_SECONDS


def _count(traffics: Sequence[Traffic], change: int, fresh: bool) -> None:
    for each in traffics:
        each.waiting += change
        each.waiting_fresh += change * fresh


async def _first_to_open(traffics: Sequence[Traffic], fresh: bool) -> Permit:
    while True:
        now = time.monotonic()
        ours = [each for each in traffics if fresh or not (each.down and each.waiting_fresh)]
        if ready := next((each for each in ours if each.opens_in(now) <= 0), None):
            return ready.begin(now)
        await asyncio.sleep(min([_POLL_SECONDS, *(each.opens_in(now) for each in ours)]))


def _lock(*key: Hashable) -> asyncio.Lock:
    return _locks.setdefault(key, asyncio.Lock())
