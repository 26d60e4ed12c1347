"""A queue of 2,000 requests whose provider fails for a while, or limits it, beside an agent on another endpoint."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aw_mock import FakeProvider
from bench.fairness import timed
from bench.rig import TIMEOUT_SECONDS, Figures, Rig, megabytes, rig

ANSWER = [{"text": "It should be with you tomorrow.", "delay": 0.05}]


class Trial:
    """A replica and the provider of its agent `queued`. The same tenant keeps calling the agent `other` meanwhile."""

    def __init__(self, bench: Rig, fake: FakeProvider, count: int) -> None:
        self.bench, self.fake, self.count = bench, fake, count
        self._others: list[asyncio.Task[float]] = []

    async def queue(self, **fields: object) -> None:
        self._began = time.perf_counter()
        await self.bench.flood("queued", ["acme"] * self.count, **fields)
        self._asking = asyncio.create_task(self._keep_asking())

    async def _keep_asking(self) -> None:
        while True:
            self._others.append(asyncio.create_task(timed(self.bench.send("other"))))
            await asyncio.sleep(0.5)

    async def figures(self, name: str) -> Figures:
        """Wait until the queue has been served, and return the figures."""
        worker = self.bench.worker
        while (consumer := await self.bench.consumer())["num_pending"] + consumer["num_ack_pending"] > 0:
            assert time.perf_counter() < self._began + TIMEOUT_SECONDS
            await asyncio.sleep(0.1)
        seconds = time.perf_counter() - self._began
        self._asking.cancel()
        others = sorted(await asyncio.gather(*self._others))
        return {
            f"{name}: requests that failed": self.count
            - len(worker.logged("dispatch", agent="queued", outcome="ok")),
            f"{name}: calls to the provider": self.fake.calls,
            f"{name}: all answered after (s)": seconds,
            f"{name}: the other agent, median (ms)": others[len(others) // 2],
            f"{name}: the other agent, at worst (ms)": others[-1],
            f"{name}: the replica's peak memory (MB)": megabytes(worker.pid, "VmHWM"),
        }


@asynccontextmanager
async def trial(count: int, slots: int, **limit: int) -> AsyncIterator[Trial]:
    async with rig() as bench:
        with FakeProvider(ANSWER, **limit) as fake, FakeProvider(ANSWER) as other:
            (pack := bench.folder / "pack").mkdir()
            for name, provider in (("queued", fake), ("other", other)):
                llm = {"provider": "openai", "model": "gpt-4o-mini", "base_url": f"{provider.url}/v1"}
                (pack / f"{name}.json").write_text(json.dumps({"llm": llm}))
            env = {"AW_SERVE_PACKS": str(pack), "AW_SERVE_CONCURRENCY": str(slots)}
            await bench.start(GREENTIC_AW_WARM_PACKS="default", **env).ready()
            yield Trial(bench, fake, count)


async def providers(scale: float) -> Figures:
    count, figures = int(2000 * scale), {}
    for slots in (256, 16):
        for name, seconds, mode in (("A 3 s blip", 3, "await"), ("A minute's outage", 60, "fire_and_forget")):
            async with trial(count, slots) as one:
                with one.fake.outage():
                    await one.queue(mode=mode)
                    await asyncio.sleep(seconds * scale)
                figures |= await one.figures(f"{name}, {slots} slots")
        async with trial(count, slots, per_second=50) as one:
            await one.queue()
            figures |= await one.figures(f"50 calls a second, {slots} slots")
    return figures
