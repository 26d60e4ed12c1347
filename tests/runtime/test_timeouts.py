"""With nothing blocking the event loop, a Timeout behaves as asyncio's does."""

import asyncio
import math

import pytest

from aw_runtime.engine.timeouts import Timeout

PAST_AND_FUTURE = pytest.mark.parametrize("delay", [-1, 0.05])


def now():
    return asyncio.get_running_loop().time()


@PAST_AND_FUTURE
async def test_a_timeout_ends_its_block_and_no_later_one(delay):
    when = now() + delay
    with pytest.raises(TimeoutError):
        async with Timeout(when) as timeout:
            await asyncio.Event().wait()
    assert (timeout.expired, now() > when - 0.002, asyncio.current_task().cancelling()) == (True, True, 0)


@PAST_AND_FUTURE
async def test_only_the_last_schedule_counts(delay):
    async with Timeout.after(delay) as postponed:
        postponed.reschedule(math.inf)
        await asyncio.sleep(0.1)
    with pytest.raises(TimeoutError):
        async with Timeout.after(3600) as advanced:
            advanced.reschedule(now() + delay)
            await asyncio.Event().wait()


@PAST_AND_FUTURE
async def test_a_timeout_whose_block_has_ended_cant_be_set_again(delay):
    async with Timeout.after(3600) as timeout:
        pass
    timeout.reschedule(now() + delay)
    await asyncio.sleep(0.1)
    assert not timeout.expired


async def test_a_cancellation_from_outside_is_not_taken_for_a_timeout():
    async def wait():
        async with Timeout.after(-1):
            asyncio.current_task().cancel()
            await asyncio.Event().wait()

    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(wait())
