"""`aw-serve dev --keep`."""

import re
import shlex
import signal

from tests.harness.desk import open_desk
from tests.harness.replica import AW_SERVE, Replica
from tests.harness.shop import AGENTS
from tests.harness.waiting import until


async def test_dev_keeps_its_data_between_starts_and_for_one_process_at_a_time(world):
    open_desk(world, **AGENTS)
    env = {
        name: world.env[name] for name in ("AW_SERVE_PACKS", "AW_SERVE_SUBJECTS", "AW_SERVE_STREAM", "LAB")
    }
    command = [AW_SERVE, "dev", "--no-sample", "--keep", world.folder / "my 100%41 data"]

    async def start(name):
        dev = Replica(env, world.folder / f"{name}.log", command)
        world.consoles.append(dev)
        exported = (await until(lambda: re.search("export (.*)\n", dev.text), 60))[1]
        world.env = env | dict(pair.split("=") for pair in shlex.split(exported))
        return dev

    first = await start("first")
    assert (
        "waiting for approval" in (await world.cli("call", "clerk", "My kettle broke.", "--session", "s"))[1]
    )
    second = Replica(env, world.folder / "second.log", command)
    assert (await second.exited(), "another `aw-serve dev` is using" in second.text) == (1, True)
    first.signal(signal.SIGINT)
    await first.exited()

    again = await start("again")
    run_id = (await world.cli("runs", "list", "-q", "kettle"))[1].splitlines()[1].split()[0]
    assert (await world.cli("runs", "resume", run_id, "--approve"))[0] == 0
    again.signal(signal.SIGINT)
    assert (await again.exited(), len(world.effects("refund"))) == (0, 1)
