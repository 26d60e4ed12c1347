"""Three replicas behind proxies, their servers, and the faults that befall them."""

import asyncio
import signal
import sys
from contextlib import AsyncExitStack
from pathlib import Path

from aw_serve.local_servers import nats_server, redis_server
from tests.harness.proxy import Proxy
from tests.harness.replica import AW_SERVE, Replica
from tests.harness.waiting import until

HERE = Path(__file__).parent
LEASE = 1
FAULTS = ("kill", "stall", "terminate", "cut_nats", "cut_redis", "restart_nats", "kill_redis")


class Fleet(AsyncExitStack):
    def __init__(self, folder, rng, sabotage, slots):
        super().__init__()
        self.folder, self.rng, self.slots = folder, rng, slots
        self.command = [sys.executable, HERE / "sabotage.py", sabotage] if sabotage else [AW_SERVE]
        self.replicas, self.proxies, self.started = {}, {}, []

    async def open(self):
        self.nats = self.enter_context(nats_server(self.folder))
        self.redis = self.enter_context(
            redis_server(self.folder, "--appendonly", "yes", "--appendfsync", "always")
        )
        for place in range(3):
            self.proxies[place] = [
                await self.enter_async_context(Proxy(s.url)) for s in (self.nats, self.redis)
            ]
        await asyncio.gather(*map(self._start, range(3)))

    async def _start(self, place):
        env = {
            "GREENTIC_EVENTS_NATS_URL": self.proxies[place][0].url,
            "GREENTIC_AW_REDIS_URL": self.proxies[place][1].url,
            "GREENTIC_AW_WARM_PACKS": "*",
            "AW_SERVE_PACKS": str(HERE / "pack"),
            "AW_SERVE_RESULTS_STREAM": "outcomes",
            "AW_SERVE_LEASE_SECONDS": str(LEASE),
            "AW_SERVE_DRAIN_SECONDS": "0.05",
            "AW_SERVE_CONCURRENCY": str(self.slots),
            "LAB": str(self.folder),
        }
        replica = self.replicas[place] = Replica(
            env, self.folder / f"replica-{len(self.started)}.log", self.command
        )
        self.started.append(replica)
        self.callback(replica.kill)
        await replica.ready()

    async def inflict(self, fault):
        await getattr(self, f"_{fault}")(self.rng.randrange(3), self.rng.random())

    async def _kill(self, place, _):
        self.replicas[place].kill()
        await self._start(place)

    async def _terminate(self, place, _):
        assert await self.replicas[place].terminate() == 0
        await self._start(place)

    async def _stall(self, place, share):
        self.replicas[place].signal(signal.SIGSTOP)
        await asyncio.sleep(LEASE * (1.5 + 1.5 * share))
        self.replicas[place].signal(signal.SIGCONT)

    async def _cut(self, proxy, share):
        proxy.close()
        await asyncio.sleep(LEASE * 2 * share**2)
        proxy.open = True

    async def _cut_nats(self, place, share):
        await self._cut(self.proxies[place][0], share)

    async def _cut_redis(self, place, share):
        await self._cut(self.proxies[place][1], share)

    async def _restart(self, server, share):
        server.stop()
        await asyncio.sleep(LEASE * 1.5 * share)
        await asyncio.to_thread(server.start)
        await until(self.replicas[0].is_ready)

    async def _restart_nats(self, _, share):
        self.nats.process.terminate()
        await asyncio.to_thread(self.nats.process.wait)
        await self._restart(self.nats, share)

    async def _kill_nats(self, _, share):
        await self._restart(self.nats, share)

    async def _kill_redis(self, _, share):
        await self._restart(self.redis, share)
