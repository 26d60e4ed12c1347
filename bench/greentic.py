"""aw-serve beside Greentic's own worker, each with its canned agent."""

import asyncio
import subprocess
import time
from collections import defaultdict
from statistics import median

from bench.rig import HERE, TIMEOUT_SECONDS, Figures, Rig, cpu_seconds, megabytes, rig
from tests.greentic.programs import CANNED_ANSWERS, start_their_worker
from tests.harness.replica import Replica

_WARM_UP = 8


async def greentic(scale: float) -> Figures:
    """Each round starts each worker anew, since Greentic's canned model soon runs out of answers."""
    subprocess.run([HERE.parent / "scripts" / "setup-greentic"], check=True)
    workers = {
        "Greentic's worker": lambda bench: start_their_worker(bench.env, bench.folder / "theirs.log"),
        "aw-serve": lambda bench: bench.start(AW_SERVE_PACKS=""),
        "aw-serve with no Redis": lambda bench: bench.start(AW_SERVE_PACKS="", GREENTIC_AW_REDIS_URL=""),
    }
    rounds = defaultdict(list)
    for _ in range(max(1, int(9 * scale))):
        for name, start in workers.items():
            async with rig() as bench:
                worker = start(bench)
                try:
                    figures = await asyncio.wait_for(_one_at_a_time(bench, worker), TIMEOUT_SECONDS)
                finally:
                    worker.kill()
            for what, value in figures.items():
                rounds[f"{what}: {name}"].append(value)
    return {name: median(values) for name, values in sorted(rounds.items())}


async def _one_at_a_time(bench: Rig, worker: Replica) -> Figures:
    async def round_trip() -> float:
        began = time.perf_counter()
        assert b'"ok":true' in (body := await bench.send("greeter")), body
        return (time.perf_counter() - began) * 1000

    first, *_ = [await round_trip() for _ in range(_WARM_UP)]
    before = cpu_seconds(worker.pid)
    trips = [await round_trip() for _ in range(CANNED_ANSWERS - _WARM_UP)]
    return {
        "Start to first reply (ms)": first,
        "Round trip, p50 (ms)": median(trips),
        "CPU for one turn (ms)": (cpu_seconds(worker.pid) - before) / len(trips) * 1000,
        "Memory (MB)": megabytes(worker.pid),
    }
