"""Runs that wait: what they cost while nothing happens, and when all are due at once."""

import asyncio
import time

from redis.asyncio import Redis

from bench.rig import TIMEOUT_SECONDS, Figures, Rig, cpu_seconds, megabytes, rig

IDLE_SECONDS = 20


async def _park(bench: Rig, count: int, until: float) -> None:
    for first in range(0, count, 200):
        answers = [bench.send("nap", input={"until": until}) for _ in range(min(200, count - first))]
        for body in await asyncio.wait_for(asyncio.gather(*answers), TIMEOUT_SECONDS):
            assert b'"code":"waiting"' in body, body


async def _idle(bench: Rig, seconds: float) -> tuple[float, float]:
    await asyncio.sleep(1)
    pids = (bench.worker.pid, bench.redis_pid)
    before = [*map(cpu_seconds, pids)]
    await asyncio.sleep(seconds)
    worker, redis = ((cpu_seconds(pid) - was) / seconds * 100 for pid, was in zip(pids, before, strict=True))
    return worker, redis


async def waiting(scale: float) -> Figures:
    parked, due, figures = int(100_000 * scale), int(10_000 * scale), {}
    async with rig() as bench, Redis.from_url(bench.env["GREENTIC_AW_REDIS_URL"]) as redis:
        worker = await bench.start(GREENTIC_AW_WARM_PACKS="default").ready()
        figures["An idle replica's use of a core, no run waiting (%)"] = (
            await _idle(bench, IDLE_SECONDS * scale)
        )[0]
        await _park(bench, parked, time.time() + 86_400)
        replica, server = await _idle(bench, IDLE_SECONDS * scale)
        figures |= {
            f"... with {parked:,} waiting (%)": replica,
            "... Redis's (%)": server,
            "... the replica's memory (MB)": megabytes(worker.pid),
            "... Redis memory for each (KB)": (await redis.info())["used_memory"] / 1024 / parked,
        }
        ended, lateness = 'aw_dispatches_total{outcome="ok"}', []
        for number in range(1, 1 + max(1, int(10 * scale))):
            await _park(bench, 1, at := time.time() + 1 + number / 10)
            await worker.reaches(ended, number)
            lateness.append(time.time() - at)
        figures["... a lone timer's run has ended after, at worst (s)"] = max(lateness)
        await _park(bench, due, at := time.time() + 3 + due / 500)
        assert time.time() < at, "they were not all parked before they were due"
        await asyncio.sleep(at - time.time())
        while await worker.metric(ended) < len(lateness) + due and time.time() < at + TIMEOUT_SECONDS:
            await asyncio.sleep(0.1)
        figures[f"{due:,} timers due at once: the last run has ended after (s)"] = time.time() - at
        await asyncio.sleep(1)
        runs = [line["run_id"] for line in worker.logged("dispatch", outcome="ok")][len(lateness) :]
        figures["... runs that ended"], figures["... more than once"] = (
            len(set(runs)),
            len(runs) - len(set(runs)),
        )
    return figures
