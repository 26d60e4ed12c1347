"""Timers that are made late must behave as asyncio's do."""

import asyncio
import math

import pytest

from aw_runtime.engine.timers import TICK, Timeout, Timer

NEAR_AND_FAR = pytest.mark.parametrize("delay", [-1, TICK / 5, TICK * 3])


def after(delay):
    return (loop := asyncio.get_running_loop()), loop.time() + delay


@NEAR_AND_FAR
async def test_a_timeout_ends_its_block_and_no_later_one(delay):
    loop, when = after(delay)
    with pytest.raises(TimeoutError), Timeout(loop, when) as timeout:
        await asyncio.Event().wait()
    assert (timeout.expired, loop.time() > when - 0.002, asyncio.current_task().cancelling()) == (
        True,
        True,
        0,
    )


@NEAR_AND_FAR
async def test_only_the_last_schedule_counts(delay):
    calls, last = [], asyncio.Event()
    Timer(*after(delay), lambda: calls.append("cancelled")).cancel()
    Timer(*after(delay), lambda: calls.append("postponed")).reschedule(math.inf)
    Timer(*after(3600), lambda: calls.append("advanced")).reschedule(after(delay)[1])
    Timer(*after(TICK * 4), last.set)
    await last.wait()
    assert calls == ["advanced"]


@NEAR_AND_FAR
async def test_a_timeout_whose_block_has_ended_cant_be_set_again(delay):
    with Timeout(*after(3600)) as timeout:
        pass
    timeout.reschedule(after(delay)[1])
    last = asyncio.Event()
    Timer(*after(TICK * 4), last.set)
    await last.wait()
    assert not timeout.expired


async def test_a_cancellation_from_outside_is_not_taken_for_a_timeout():
    async def wait():
        with Timeout(*after(-1)):
            asyncio.current_task().cancel()
            await asyncio.Event().wait()

    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(wait())


def test_a_loop_that_ended_before_its_tick_doesnt_hold_up_the_next():
    async def run(work):
        with Timeout(*after(TICK * 3)):
            await work

    asyncio.run(run(asyncio.sleep(0)))
    with pytest.raises(TimeoutError):
        asyncio.run(run(asyncio.sleep(60)))
