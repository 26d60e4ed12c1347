"""What a timeout makes of time for which the event loop was blocked."""

import asyncio
import math
import time

import pytest
import uvloop

from aw_bridge.connection.patience import patience
from aw_ledger.transport.connection import Connection
from aw_runtime.engine import usercode
from aw_runtime.engine.timeouts import Timeout

EACH_LOOP = pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])


async def hog():
    time.sleep(1.2)


async def hog_for_ever():
    while True:
        await hog()
        await asyncio.sleep(0)


async def hog_in_a_callback():
    asyncio.get_running_loop().call_soon(time.sleep, 1.2)


async def write_in_steps():
    for _ in range(5):
        await asyncio.sleep(0.01)


async def nothing():
    pass


@EACH_LOOP
@pytest.mark.parametrize(
    ("work", "other", "firm", "ends"),
    [
        (write_in_steps, hog, False, "in time"),
        (write_in_steps, hog_in_a_callback, False, "in time"),
        (lambda: time.sleep(0.2), hog, False, "in time"),
        (hog, nothing, False, "in time"),
        (hog_for_ever, nothing, False, "timed out"),
        (lambda: asyncio.sleep(20), hog, False, "timed out"),
        (write_in_steps, hog, True, "timed out"),
    ],
    ids=[
        "async",
        "a callback blocks",
        "thread",
        "its own block",
        "endless blocks",
        "slow anyway",
        "a deadline",
    ],
)
def test_a_timeout_leaves_out_time_for_which_others_block_the_loop(run, work, other, firm, ends):
    async def call():
        when = asyncio.get_running_loop().time() + 0.6
        try:
            async with Timeout(when, latest=when if firm else math.inf):
                await usercode.call(work)
        except TimeoutError:
            return "timed out"
        return "in time"

    async def both():
        return (await asyncio.gather(call(), usercode.call(other)))[0]

    assert run(both()) == ends


@EACH_LOOP
def test_a_block_uses_up_no_patience_with_nats(run):
    async def wait(work):
        async with patience(0.6):
            await hog_in_a_callback()
            await work()

    run(wait(write_in_steps))
    with pytest.raises(TimeoutError):
        run(wait(lambda: asyncio.sleep(20)))


@EACH_LOOP
@pytest.mark.parametrize("connected", [True, False], ids=["connected", "connecting"])
def test_a_block_is_no_silence_from_redis(run, redis_url, connected):
    async def ask():
        connection = Connection({"host": "127.0.0.1", "port": int(redis_url.rpartition(":")[2])})
        if connected:
            await connection.ask(("PING",))
        await hog_in_a_callback()
        replies = await connection.ask(("PING",), silence=0.6)
        await connection.aclose()
        return replies

    assert run(ask()) == [b"PONG"]
