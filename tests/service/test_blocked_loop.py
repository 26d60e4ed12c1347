"""An async tool or hook that blocks the event loop costs other turns time, and nothing else."""

import json
import signal
from contextlib import ExitStack

import pytest

from tests.harness.proxy import Proxy
from tests.harness.topologies import redis_cluster, redis_sentinel
from tests.harness.waiting import until
from tests.production.test_failover import follow

WARNING = "the event loop is blocked"
BLOCKERS = """

@tool(effect="write")
async def hog(ctx: ToolContext):
    await act("hog", ctx)
    open(LAB / "blocked", "w").close()
    time.sleep(ctx.input["seconds"])


class Hoarder:
    async def before_model(self, request, ctx):
        time.sleep(2)


hoarder = Hoarder()
"""


def calling(tool, **more):
    script = [{"tool_calls": [{"name": tool}]}, {"text": "Done."}]
    return {"tools": [tool], "llm": {"provider": "mock", "script": script}, **more}


def add_blockers(world, prelude="", **limits):
    world.serve_agents(
        payer=calling("pay", limits=limits),
        hog=calling("hog", limits=limits | {"timeout": 60}),
        hooked=calling("look", middleware=["hoarder"]),
    )
    tools = world.folder / "packs" / "own" / "tools.py"
    tools.write_text(tools.read_text() + BLOCKERS + prelude)
    world.configure(warm="*")


async def pay_through_a_block(world, peer="serves"):
    """Twenty writes are under way, and finish, while another tenant's tool blocks for 5 s. The lease is 2 s."""
    blocked = await world.start()
    sent = [await world.send("payer", tenant="other", pay="blocked") for _ in range(20)]
    sent.append(await world.send("hog", hog="gate", seconds=5))
    await world.running("pay", 20)
    await world.running("hog")
    if peer == "serves":
        await world.start()
    elif peer == "waits":
        await world.spawn().says("GREENTIC_AW_REDIS_URL")
    world.open_gate()
    await until((world.folder / "blocked").exists)
    sent.append(await world.send("payer", tenant="other"))
    assert [(await world.answer(one)).code for one in sent] == ["ok"] * 22
    assert [len(world.answers_to(one)) for one in sent] == [1] * 22
    assert (len(world.began("pay")), len(world.began("hog"))) == (21, 1)
    assert [line["code"] for line in blocked.logged(WARNING)] == ["hog"]
    assert not blocked.logged("the ledger is away")
    return blocked


@pytest.mark.parametrize(
    "setup", ["default", "short limits", "core", "memory", "proceed", "sentinel", "cluster"]
)
async def test_other_tenants_writes_outlast_a_block(world, setup):
    limits = {"tool_timeout": 4.5, "timeout": 4.5} if setup == "short limits" else {}
    add_blockers(world, **limits)
    settings = {
        "core": {"jetstream": "off"},
        "memory": {"redis": ""},
        "proceed": {"on_ledger_error": "proceed"},
    }
    world.configure(**settings.get(setup, {}))
    with ExitStack() as stack:
        if setup == "sentinel":
            follow(world, stack.enter_context(redis_sentinel(world.folder))[-1])
        if setup == "cluster":
            world.configure(redis=stack.enter_context(redis_cluster(world.folder))[0].url, redis_cluster="on")
        blocked = await pay_through_a_block(
            world, {"memory": "waits", "short limits": None}.get(setup, "serves")
        )
    assert len(blocked.logged("serving")) == 1


async def test_a_connection_that_nats_drops_during_a_block_gives_nothing_to_another_replica(world):
    add_blockers(world)
    world.configure(redis="")
    async with Proxy(world.nats_url) as proxy:
        first, second = await world.start(nats=proxy.url), world.spawn()
        await second.says("GREENTIC_AW_REDIS_URL")
        sent = await world.send("hog", seconds=7)
        await until(lambda: first.logged(WARNING))
        proxy.cut()
        assert (await world.answer(sent)).code == "ok"
        await until(lambda: len(first.logged("serving")) == 2)
        assert not second.logged("serving")


async def test_a_block_lets_no_tenant_pass_its_limit(world):
    add_blockers(world)
    world.limit(other={"max_concurrency": 1})
    blocked = await world.start()
    sent = [await world.send("payer", tenant="other", pay="blocked")]
    await world.running("pay")
    sent.append(await world.send("hog", hog="gate", seconds=8))
    await world.running("hog")
    await world.start()
    world.open_gate()
    await until(lambda: blocked.logged(WARNING))
    sent.append(await world.send("payer", tenant="other"))
    assert [(await world.answer(one)).code for one in sent] == ["ok"] * 3
    assert world.effects("pay", "end")[0]["pid"] == blocked.pid


async def test_a_hook_that_blocks_is_named(world):
    add_blockers(world)
    replica = await world.start()
    await world.send("hooked")
    (warning, *_) = await until(lambda: replica.logged(WARNING))
    assert (warning["code"], warning["at"].split(":")[0]) == ("Hoarder.before_model", "tools.py")


async def test_a_replica_that_stays_blocked_loses_its_leases(world):
    add_blockers(world, "import aw_serve.sessions.watchdog as watchdog\nwatchdog.MAX_BLOCK_SECONDS = 3\n")
    wedged = await world.start()
    sent = await world.send("hog", seconds=600)
    await until(lambda: wedged.logged(WARNING))
    await world.start()
    assert (await world.answer(sent)).code == "needs_reconciliation"
    assert "hog" in json.dumps(wedged.logged("the event loop is still blocked, so its leases will lapse"))


async def test_a_replica_that_is_stopped_during_a_block_loses_its_leases(world):
    add_blockers(world)
    stalled = await world.start()
    sent = await world.send("hog", seconds=600)
    await until(lambda: stalled.logged(WARNING))
    stalled.signal(signal.SIGSTOP)
    await world.start()
    assert (await world.answer(sent)).code == "needs_reconciliation"
