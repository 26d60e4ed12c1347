"""The benchmark's measures. Each returns its figures by name, and `scale` shrinks its counts."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable
from itertools import product
from statistics import median

from redis.asyncio import Redis

from aw_serve.sessions.store import WRITE_SECONDS
from bench.console import console
from bench.desk import desk, notifications
from bench.evals import evals
from bench.fairness import backlog_size, fairness
from bench.knowledge import knowledge
from bench.lists import lists
from bench.providers import providers
from bench.realistic import paced, realistic, record
from bench.rig import TIMEOUT_SECONDS, Figures, Sample, cpu_seconds, megabytes, ratios, rig
from bench.streams import streams
from bench.waiting import waiting
from tests.harness.proxy import Proxy

ROUNDS = 7


def median_of(samples: Iterable[Sample], field: str) -> float:
    return median(getattr(sample, field) for sample in samples)


async def in_flight(scale: float) -> Figures:
    """Memory for many turns at once. Each turn's model takes 20 s, which is longer than a lease."""
    count = int(5000 * scale)
    async with rig() as bench:
        worker = bench.start(AW_SERVE_CONCURRENCY=str(count))
        await bench.load("plain", 640)
        before = megabytes(worker.pid)
        answers = await asyncio.wait_for(
            asyncio.gather(*(bench.send("slow") for _ in range(count))), TIMEOUT_SECONDS
        )
        lines = worker.logged("dispatch", agent="slow")
        assert all(b'"ok":true' in body for body in answers)
        assert max(line["ms"] for line in lines) < 40_000, "they were not all in flight at once"
        return {
            f"{count:,} in flight: peak memory for each (KB)": (megabytes(worker.pid, "VmHWM") - before)
            * 1024
            / count,
            "... leases lost or messages redelivered": sum(
                x["outcome"] != "ok" or x["delivery"] > 1 for x in lines
            ),
        }


async def growth(scale: float) -> Figures:
    """How CPU grows with a session's age and with a turn's steps. Rounds alternate between the two sizes."""
    ages, steps = defaultdict(list), defaultdict(list)
    async with rig() as bench:
        bench.start()
        lanes = max(1, int(64 * scale))

        async def talk(age: int, turns: int) -> float:
            return (await bench.load("plain", turns * lanes, lanes, turns=10**6, sessions=f"age{age}")).cpu

        for age in (1000, 100):
            await talk(age, age - 50)
        for age in (100, 1000) * 20:
            ages[age].append(await talk(age, 5))
        for count in (10, 100) * 2 * ROUNDS:
            sample = await bench.load(f"steps{count}", max(32, int(6400 * scale) // count), 32, turns=1)
            steps[count].append(sample.cpu)
    figures = _pair("CPU around a session's turn {:,} (µs)", ages)
    return figures | _pair("CPU for a turn of {} steps (µs)", steps)


def _pair(label: str, rounds: dict[int, list[float]]) -> Figures:
    small, large = rounds
    figures = {label.format(size): median(rounds[size]) for size in rounds}
    return figures | {f"... {large:,} against {small:,}": median(ratios(rounds[large], rounds[small]))}


async def queue_depth(scale: float) -> Figures:
    """The cost of each queued request. A queue that just fills the slots is subtracted, to leave out the start."""
    few = 300
    depths = [few + int((depth - few) * scale) for depth in (3000, 30_000)]
    cpu, memory = defaultdict(lambda: defaultdict(list)), defaultdict(list)
    for number in range(max(1, int(10 * scale))):
        used = {}
        for depth in (few, *depths)[:: -1 if number % 2 else 1]:
            used[depth], peak = await _serve_queue(depth)
            memory[depth].append(peak)
        for depth, name in product(depths, used[few]):
            cpu[name][depth].append((used[depth][name] - used[few][name]) / (depth - few) * 1e6)
    figures = _pair("CPU, queue of {:,} (µs)", cpu["replica"])
    rounds = ratios(*reversed(cpu["replica"].values()))
    figures["... lowest round of queues"], figures["... highest round of queues"] = min(rounds), max(rounds)
    for name, depth in product(("Redis", "NATS"), depths):
        figures[f"{name}'s CPU, queue of {depth:,} (µs)"] = median(cpu[name][depth])
    return figures | {f"Peak memory, queue of {depth:,} (MB)": median(memory[depth]) for depth in depths}


async def _serve_queue(depth: int) -> tuple[dict[str, float], float]:
    """Each process's CPU while a new replica serves a queue and writes its counts, and the replica's peak memory."""
    async with rig() as bench:
        answers = await bench.flood("plain", ["acme"] * depth)
        servers = {"Redis": bench.redis_pid, "NATS": bench.nats_pid}
        before = {name: cpu_seconds(pid) for name, pid in servers.items()}
        worker = bench.start()
        await _all_ok(answers)
        await asyncio.sleep(2 * WRITE_SECONDS)
        used = {name: cpu_seconds(pid) - before[name] for name, pid in servers.items()}
        return used | {"replica": cpu_seconds(worker.pid)}, megabytes(worker.pid, "VmHWM")


async def large(scale: float) -> Figures:
    """Requests that are all queued before the replica starts, and histories behind a slow link to Redis."""
    figures, count = {}, int(100 * scale)
    for queued in (count, 10 * count):
        async with rig() as bench:
            answers = [await bench.send_large("plain", None, 500_000) for _ in range(queued)]
            worker = bench.start()
            await _all_ok(answers)
            figures[f"Peak memory, {queued:,} requests of 500 KB (MB)"] = megabytes(worker.pid, "VmHWM")
    async with rig() as bench, Proxy(bench.env["GREENTIC_AW_REDIS_URL"]) as proxy:
        bench.start(GREENTIC_AW_REDIS_URL=proxy.url)
        sessions = [f"long-{number}" for number in range(2 * count)]
        await _all_ok([await bench.send_large("plain", session, 400_000) for session in sessions])
        proxy.bytes_per_second, began = 25e6, time.perf_counter()
        await _all_ok([bench.send("plain", session) for session in sessions])
        figures[f"{len(sessions)} histories of 400 KB at 25 MB/s (s)"] = time.perf_counter() - began
    return figures


async def _all_ok(answers: list[asyncio.Future[bytes]]) -> None:
    for body in await asyncio.wait_for(asyncio.gather(*answers), TIMEOUT_SECONDS):
        assert b'"ok":true' in body, body


async def soak(scale: float) -> Figures:
    figures, quarter = {}, int(50_000 * scale)
    for ledger, env in (("Redis", {}), ("memory", {"GREENTIC_AW_REDIS_URL": ""})):
        async with rig() as bench:
            worker = bench.start(**env)
            for done in range(1, 5):
                await bench.load("plain", quarter, 50)
                figures[f"Memory after {done * quarter:,}, {ledger} ledger (MB)"] = megabytes(worker.pid)
            if not env:
                async with Redis.from_url(bench.env["GREENTIC_AW_REDIS_URL"]) as redis:
                    figures["Redis memory for a plain turn (KB)"] = (
                        (await redis.info())["used_memory"] / 4096 / quarter
                    )
    return figures


async def start(scale: float) -> Figures:
    """Time from start to first reply, with the canned agent. The first start writes bytecode, so it is left out."""
    canned = {"AW_SERVE_PACKS": "", "GREENTIC_AW_REDIS_URL": ""}
    cases = {
        "plain worker": ("plain", {}),
        "aw-serve": ("aw-serve", canned),
        "aw-serve with Redis": ("aw-serve", {"AW_SERVE_PACKS": ""}),
    }
    times = defaultdict(list)
    for _ in range(1 + max(1, int(9 * scale))):
        for name, (worker, env) in cases.items():
            async with rig() as bench:
                answer, began = bench.send("greeter"), time.perf_counter()
                bench.start(worker, **env)
                await asyncio.wait_for(answer, TIMEOUT_SECONDS)
                times[name].append((time.perf_counter() - began) * 1000)
    figures = {f"Start to first reply: {name} (ms)": median(times[name][1:]) for name in cases}
    figures["Start against the plain worker"] = median(ratios(times["aw-serve"], times["plain worker"])[1:])
    return figures


async def provider(scale: float) -> Figures:
    """A short turn with `provider: openai`. With 500 callers the fake takes 1 s, so that all are in flight."""
    figures = {}
    for callers, delay, count in ((1, 0, int(300 * scale)), (int(500 * scale), 1, int(2500 * scale))):
        async with rig() as bench:
            url = bench.start_helper("provider", str(delay)) + "/v1"
            worker = bench.start(
                OPENAI_BASE_URL=url, GREENTIC_AW_WARM_PACKS="openai", AW_SERVE_CONCURRENCY="500"
            )
            await worker.ready()
            if not delay:
                for nth in ("first", "second"):
                    figures[f"openai, a warm agent's {nth} turn (ms)"] = (
                        await bench.load("openai", 1, 1)
                    ).p50_ms
            samples = [await bench.load("openai", count, callers) for _ in range(3)]
            figures[f"openai, {callers} at once: CPU (µs)"] = median_of(samples, "cpu")
            figures[f"openai, {callers} at once: p50 less the model's time (ms)"] = (
                median_of(samples, "p50_ms") - delay * 1000
            )
            figures[f"openai, {callers} at once: peak memory (MB)"] = megabytes(worker.pid, "VmHWM")
    return figures


MEASURES = {
    measure.__name__: measure
    for measure in (
        realistic,
        paced,
        record,
        lists,
        desk,
        notifications,
        evals,
        in_flight,
        growth,
        queue_depth,
        large,
        soak,
        start,
        provider,
        fairness,
        backlog_size,
        waiting,
        providers,
        knowledge,
        console,
        streams,
    )
}
