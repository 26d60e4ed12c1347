"""Each measure returns its figures by name. `scale` shrinks the counts, for a quick look."""

import asyncio
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import AsyncExitStack
from statistics import median

from redis.asyncio import Redis

from bench.console import console
from bench.fairness import backlog_size, fairness
from bench.knowledge import knowledge
from bench.realistic import langgraph, paced, realistic
from bench.rig import HERE, PATIENCE, QUIET, Sample, cpu_seconds, megabytes, peers_python, rig
from bench.waiting import waiting
from tests.harness.proxy import Proxy

Figures = dict[str, float]
ROUNDS = 7


def middle(samples: Iterable[Sample], field: str) -> float:
    return median(getattr(sample, field) for sample in samples)


async def turns(scale: float) -> Figures:
    """The workers take turns, round by round, so that the machine's moods fall on all alike."""
    cases = {
        "echo worker": ("echo", "plain"),
        "plain worker": ("plain", "plain"),
        "aw-serve": ("aw-serve", "plain"),
        "aw-serve, one read": ("aw-serve", "read"),
        "aw-serve, one write": ("aw-serve", "write"),
    }
    many, one, rigs = defaultdict(list), defaultdict(list), {}
    async with AsyncExitStack() as stack:
        for name, (worker, agent) in cases.items():
            rigs[name] = await stack.enter_async_context(rig())
            rigs[name].start(worker)
            await rigs[name].load(agent, 640)
        for _ in range(3 * ROUNDS):
            for name, (_, agent) in cases.items():
                many[name].append(await rigs[name].load(agent, max(64, int(1920 * scale))))
                one[name].append(await rigs[name].load(agent, int(200 * scale), 1))
    figures = {f"CPU, 64 callers: {name} (µs)": middle(many[name], "cpu") for name in cases}
    figures |= {f"Redis CPU: {name} (µs)": middle(many[name], "redis_cpu") for name in list(cases)[1:]}
    figures |= {f"Dispatches a second: {name}": middle(many[name], "per_second") for name in cases}
    figures |= {f"Round trip, one caller, p50: {name} (ms)": middle(one[name], "p50_ms") for name in cases}
    ratios = [
        ours.cpu / plain.cpu for ours, plain in zip(many["aw-serve"], many["plain worker"], strict=True)
    ]
    figures["CPU against the plain worker"] = median(ratios)
    figures["... lowest round"], figures["... highest round"] = min(ratios), max(ratios)
    return figures


async def in_flight(scale: float) -> Figures:
    """Each turn's model takes 20 s, which is longer than a lease."""
    count = int(5000 * scale)
    async with rig() as bench:
        worker = bench.start(AW_SERVE_CONCURRENCY=str(count))
        await bench.load("plain", 640)
        before = megabytes(worker.pid)
        answers = await asyncio.wait_for(
            asyncio.gather(*(bench.send("slow") for _ in range(count))), PATIENCE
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
    figures = {}
    async with rig() as bench:
        bench.start()
        done = 0
        for turn in (100, 1000):
            lanes = max(1, int(32 * scale))
            await bench.load("plain", (turn - 50 - done) * lanes, lanes, turns=10**6, sessions="long")
            sample, done = (
                await bench.load("plain", 100 * lanes, lanes, turns=10**6, sessions="long"),
                turn + 50,
            )
            figures[f"CPU around a session's turn {turn:,} (µs)"] = sample.cpu
        samples = defaultdict(list)
        for steps in (10, 100) * ROUNDS:
            samples[steps].append(
                await bench.load(f"steps{steps}", max(32, int(6400 * scale) // steps), 32, turns=1)
            )
        figures |= {
            f"CPU for a turn of {steps} steps (µs)": middle(samples[steps], "cpu") for steps in samples
        }
    queues = defaultdict(list)
    for depth in (int(3000 * scale), int(30_000 * scale)) * max(1, int(5 * scale)):
        queues[depth].append(await _work_off(depth))
    for depth, rounds in queues.items():
        cpu, memory = map(median, zip(*rounds, strict=True))
        figures[f"CPU, queue of {depth:,} (µs)"] = cpu
        figures[f"Peak memory, queue of {depth:,} (MB)"] = memory
    return figures


async def _work_off(depth: int) -> tuple[float, float]:
    """A new replica's CPU for each request of a queue, after the first tenth, and its peak memory."""
    async with rig() as bench:
        answers = [bench.send("plain") for _ in range(depth)]
        worker = bench.start()
        await answers[depth // 10]
        before, left = cpu_seconds(worker.pid), sum(not answer.done() for answer in answers)
        await asyncio.wait_for(asyncio.gather(*answers), PATIENCE)
        return (cpu_seconds(worker.pid) - before) / max(1, left) * 1e6, megabytes(worker.pid, "VmHWM")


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
    for body in await asyncio.wait_for(asyncio.gather(*answers), PATIENCE):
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
    """The canned agent, as in the test container. The first start is left out: it writes bytecode."""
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
                await asyncio.wait_for(answer, PATIENCE)
                times[name].append((time.perf_counter() - began) * 1000)
    figures = {f"Start to first reply: {name} (ms)": median(times[name][1:]) for name in cases}
    figures["Start against the plain worker"] = median(times["aw-serve"][1:]) / median(
        times["plain worker"][1:]
    )
    return figures


async def provider(scale: float) -> Figures:
    """The whole path with `provider: openai`. At 500, the fake takes 1 s, so that all are in flight."""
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
            figures[f"openai, {callers} at once: CPU (µs)"] = middle(samples, "cpu")
            figures[f"openai, {callers} at once: p50 less the model's time (ms)"] = (
                middle(samples, "p50_ms") - delay * 1000
            )
            figures[f"openai, {callers} at once: peak memory (MB)"] = megabytes(worker.pid, "VmHWM")
    return figures


async def peers(_: float) -> Figures:
    """Durable frameworks, with an instant model."""
    python, figures = peers_python(), {}
    for peer, name in (("dbos", "DBOS"), ("langgraph", "LangGraph")):
        with tempfile.TemporaryDirectory() as folder:
            command = [python, HERE / "peers" / "turns.py", peer, folder]
            figures[f"CPU, one tool: {name} (µs)"] = float(
                subprocess.check_output(command, env=QUIET).split()[-1]
            )
    return figures


MEASURES = {
    measure.__name__: measure
    for measure in (
        realistic,
        paced,
        turns,
        in_flight,
        growth,
        large,
        soak,
        start,
        provider,
        fairness,
        backlog_size,
        waiting,
        knowledge,
        console,
    )
}
PEERS = [langgraph, peers]
