"""Users' code is contained without changing the host's event loop or keeping its process alive."""

import asyncio
import subprocess
import sys

import pytest

from aw_runtime.engine import usercode

STUBBORN = """
import asyncio, contextlib, gc
from aw_runtime.engine import usercode

async def never_stop():
    while True:
        try:
            await asyncio.sleep(0.01)
        except:
            print("caught", flush=True)

async def main():
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(usercode.call(never_stop), 0.05)
    print("abandoned", flush=True)
    gc.collect()
    await asyncio.sleep(0.1)

asyncio.run(main())
"""


def test_abandoned_code_never_runs_again_even_as_the_process_exits():
    ran = subprocess.run([sys.executable, "-c", STUBBORN], capture_output=True, text=True, timeout=30)
    assert (ran.returncode, ran.stdout.split(), ran.stderr) == (0, ["caught", "caught", "abandoned"], "")


@pytest.mark.parametrize("has_factory", [False, True])
async def test_the_host_keeps_its_task_factory_and_a_tools_task_cant_exit(has_factory):
    loop, made = asyncio.get_running_loop(), []

    def factory(loop, work, **options):
        made.append(work)
        return asyncio.Task(work, loop=loop, **options)

    async def leave():
        sys.exit(3)

    async def start_a_task():
        await asyncio.create_task(leave())

    loop.set_task_factory(own := factory if has_factory else None)
    try:
        with pytest.raises(usercode.Interrupted):
            await usercode.call(start_a_task)
        assert (loop.get_task_factory(), len(made)) == (own, has_factory)
    finally:
        loop.set_task_factory(None)
