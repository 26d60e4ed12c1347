"""Two replicas of 32 slots, shared by tenants whose turns take 0.2 s."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from statistics import quantiles

from bench.rig import TIMEOUT_SECONDS, Figures, Rig, cpu_seconds, megabytes, rig
from tests.harness.replica import Replica
from tests.harness.waiting import until

SLOTS = 32
SETTLE_SECONDS = 10


@asynccontextmanager
async def fleet(tenants: dict | None = None, **env: str) -> AsyncIterator[tuple[Rig, list[Replica]]]:
    async with rig() as bench:
        if tenants:
            (path := bench.folder / "tenants.json").write_text(json.dumps({"tenants": tenants}))
            env["AW_SERVE_TENANTS"] = str(path)
        env |= {"AW_SERVE_CONCURRENCY": str(SLOTS), "GREENTIC_AW_WARM_PACKS": "default"}
        yield bench, [await replica.ready() for replica in [bench.start(**env), bench.start(**env)]]


async def timed(answer: Awaitable[bytes], expected: bytes = b'"ok":true') -> float:
    began = time.perf_counter()
    body = await asyncio.wait_for(answer, TIMEOUT_SECONDS)
    assert expected in body, body
    return (time.perf_counter() - began) * 1000


async def quiet_p99(bench: Rig, seconds: float) -> float:
    """Tenant B's p99 latency in ms, while it sends ten requests a second."""
    times = []
    for _ in range(max(2, int(seconds * 10))):
        times.append(asyncio.create_task(timed(bench.send("fifth", tenant="b"))))
        await asyncio.sleep(0.1)
    return quantiles(await asyncio.gather(*times), n=100, method="inclusive")[-1]


async def operations(bench: Rig, count: int) -> float:
    """The slowest status or cancel, in ms. Each is for a turn of B's that is waiting, or is 2 s from its write."""
    times = []
    for number in range(count):
        turn = bench.send("late_write", session := f"cancelled-{number}", tenant="b")
        await asyncio.sleep(0.3)
        times.append(await timed(bench.send("any", session, tenant="b", operation="aw.status")))
        cancel = bench.send("any", session, tenant="b", operation="aw.cancel")
        times.append(await timed(cancel, b'"cancelled":true'))
        outcome = json.loads(await asyncio.wait_for(turn, TIMEOUT_SECONDS))
        assert (outcome["error"]["code"], outcome["output"]["usage"]["tool_calls"]) == ("cancelled", 0)
    return max(times)


async def all_pulled(bench: Rig) -> None:
    """Wait until the replicas have pulled every request, and so have started it or set it aside."""

    async def none_left() -> bool:
        return (await bench.consumer())["num_pending"] == 0

    await until(none_left, TIMEOUT_SECONDS)


async def behind_a_backlog(scale: float) -> Figures:
    count = int(20_000 * scale)
    async with fleet() as (bench, _):
        figures = {"B's p99 alone (ms)": await quiet_p99(bench, 10 * scale)}
        began = time.perf_counter()
        backlog = await bench.flood("fifth", ["a"] * count)
        published = time.perf_counter()
        await all_pulled(bench)
        figures[f"Time to look past {count:,} (s)"] = time.perf_counter() - began
        await asyncio.sleep(published + SETTLE_SECONDS * scale - time.perf_counter())
        figures[f"B's p99 behind {count:,} (ms)"] = await quiet_p99(bench, 20 * scale)
        figures["... slowest cancel or status (ms)"] = await operations(bench, max(1, int(20 * scale)))
        figures["... A's requests still waiting by then"] = sum(not answer.done() for answer in backlog)
    async with fleet() as (bench, _):
        await bench.flood("slow", ["a"] * 2 * SLOTS)
        await all_pulled(bench)
        figures["Every slot busy: slowest cancel or status (ms)"] = await busy_operations(bench)
    return figures


async def busy_operations(bench: Rig) -> float:
    times = []
    for number in range(20):
        bench.send("late_write", session := f"waiting-{number}", tenant="b")
        await asyncio.sleep(0.05)
        times.append(await timed(bench.send("any", session, tenant="b", operation="aw.status")))
        times.append(
            await timed(bench.send("any", session, tenant="b", operation="aw.cancel"), b'"cancelled":true')
        )
    return max(times)


async def by_weight(scale: float) -> Figures:
    count = max(400, int(5000 * scale))
    async with fleet({"a": {"weight": 3}}) as (bench, _):
        backlogs = {tenant: await bench.flood("fifth", [tenant] * count) for tenant in "ab"}
        await all_pulled(bench)
        await asyncio.sleep(0.4)

        def done() -> Counter[str]:
            return Counter({tenant: sum(answer.done() for answer in backlogs[tenant]) for tenant in "ab"})

        before = done()
        await backlogs["a"][-SLOTS * 4]
        during = done() - before
        return {"Completed with weights 3 and 1": during["a"] / max(1, during["b"])}


async def alone(scale: float) -> Figures:
    count, rates = int(10_000 * scale), {}
    for fair in ("on", "off"):
        async with fleet(AW_SERVE_FAIR=fair) as (bench, _):
            began = time.perf_counter()
            await asyncio.gather(*map(timed, await bench.flood("fifth", ["a"] * count)))
            rates[fair] = count / (time.perf_counter() - began)
    figures = {f"A alone, turns a second, AW_SERVE_FAIR={fair}": rate for fair, rate in rates.items()}
    return figures | {"... on against off": rates["on"] / rates["off"]}


async def backlog_size(scale: float) -> Figures:
    figures: Figures = {}
    for tenants, count in ((1, 20_000), (1000, 20_000), (1000, 200_000)):
        figures |= await _at_size(tenants, int(count * scale), int(3000 * scale))
    return figures


async def _at_size(tenants: int, count: int, turns: int) -> Figures:
    """Measure CPU while a backlog of `count` is set aside, and then over `turns` turns."""
    async with fleet() as (bench, replicas):
        pids = {"replicas": [r.pid for r in replicas], "Redis": [bench.redis_pid], "NATS": [bench.nats_pid]}

        def cpu() -> Counter[str]:
            return Counter({name: sum(map(cpu_seconds, own)) for name, own in pids.items()})

        began, finished = cpu(), []
        for answer in await bench.flood("fifth", (f"t{n % tenants}" for n in range(count)), deadline_ms=None):
            answer.add_done_callback(finished.append)
        await all_pulled(bench)
        await asyncio.sleep(0.5)
        when_pulled, first = cpu(), len(finished)
        await until(lambda: len(finished) >= min(count, first + turns), TIMEOUT_SECONDS)
        running, turns = cpu() - when_pulled, max(1, len(finished) - first)
        case = f"{count:,} waiting, {tenants:,} tenant{'s' * (tenants > 1)}"
        figures = {f"{case}: a replica's peak memory (MB)": max(megabytes(r.pid, "VmHWM") for r in replicas)}
        for name in pids:
            figures[f"{case}: {name}, to set one aside (µs)"] = (when_pulled - began)[name] / count * 1e6
            figures[f"{case}: {name}, for a turn (µs)"] = running[name] / turns * 1e6
        return figures


async def long_sessions(scale: float) -> Figures:
    length = max(2, int(100 * scale))
    async with fleet() as (bench, _):
        began, redis = time.perf_counter(), cpu_seconds(bench.redis_pid)
        answers = [bench.send("fifth", f"long-{n}", tenant="a") for _ in range(length) for n in range(40)]
        first = await timed(bench.send("fifth", tenant="b"))
        p99 = await quiet_p99(bench, length * 0.17)
        await asyncio.gather(*map(timed, answers))
        seconds, delivered = time.perf_counter() - began, (await bench.consumer())["delivered"]
        return {
            f"40 sessions of {length}: seconds": seconds,
            "... deliveries for each request": delivered["consumer_seq"] / delivered["stream_seq"],
            "... B's request, sent just behind them all (ms)": first,
            "... B's p99 from then on (ms)": p99,
            "... Redis's use of a core (%)": (cpu_seconds(bench.redis_pid) - redis) / seconds * 100,
        }


async def fairness(scale: float) -> Figures:
    figures: Figures = {}
    for measure in (behind_a_backlog, by_weight, alone, long_sessions):
        figures |= await measure(scale)
    return figures
