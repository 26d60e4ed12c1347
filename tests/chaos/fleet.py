"""Three replicas, each with its own way to the servers, and the faults that befall them."""

import asyncio
import json
import signal
import sys
from contextlib import AsyncExitStack
from pathlib import Path

from tests.chaos.servers import LEASE
from tests.harness.replica import Replica
from tests.harness.waiting import until

HERE = Path(__file__).parent
TENANTS = {"acme": {"weight": 3}, "globex": {"max_concurrency": 12}, "initech": {}}


class Fleet(AsyncExitStack):
    FAULTS = ("kill", "stall", "terminate", "cut_nats", "cut_redis", "silent_nats", "silent_redis")

    def __init__(self, folder, rng, servers, env, sabotage=None):
        super().__init__()
        self.folder, self.rng, self._servers = folder, rng, servers
        self._command = [sys.executable, HERE / "sabotage.py", sabotage] if sabotage else None
        (folder / "tenants.json").write_text(json.dumps({"tenants": TENANTS}))
        self._env = env | {
            "GREENTIC_AW_WARM_PACKS": "*",
            "AW_SERVE_PACKS": str(HERE / "packs"),
            "AW_SERVE_TENANTS": str(folder / "tenants.json"),
            "AW_SERVE_RESULTS_STREAM": "outcomes",
            "AW_SERVE_AUDIT_STREAM": "audit",
            "AW_SERVE_LEASE_SECONDS": str(LEASE),
            "AW_SERVE_DRAIN_SECONDS": "0.05",
            "LAB": str(folder),
        }
        self._replicas, self.started = {}, []
        self._awake = asyncio.Event()
        self._awake.set()

    async def open(self, count=3):
        self._routes = [await self._servers.route() for _ in range(count)]
        await asyncio.gather(*map(self._start, range(count)))

    async def nobody_stalled(self):
        await self._awake.wait()

    async def _start(self, place):
        env, log = self._env | self._routes[place][0], self.folder / f"replica-{len(self.started)}.log"
        self.started.append(replica := Replica(env, log, self._command))
        self._replicas[place] = replica
        self.callback(replica.kill)
        await until(replica.is_ready, 120)

    def _any(self):
        return self.rng.randrange(len(self._routes))

    async def kill(self):
        self._replicas[place := self._any()].kill()
        await self._start(place)

    async def terminate(self):
        replica = self._replicas[place := self._any()]
        assert await replica.terminate() == 0, replica.log_path
        await self._start(place)

    async def stall(self):
        self._awake.clear()
        (replica := self._replicas[self._any()]).signal(signal.SIGSTOP)
        await asyncio.sleep(LEASE * self.rng.uniform(1.5, 3))
        replica.signal(signal.SIGCONT)
        for _ in range(3):  # By then it has gone on with all that it had in hand.
            await replica.get("/healthz")
        self._awake.set()

    async def cut_nats(self):
        await self._cut(self._routes[self._any()][1])

    async def cut_redis(self):
        await self._cut(self._routes[self._any()][2])

    async def silent_nats(self):
        await self._silence(self._routes[self._any()][1])

    async def silent_redis(self):
        await self._silence(self._routes[self._any()][2])

    async def _cut(self, proxies):
        for proxy in proxies:
            proxy.close()
        await asyncio.sleep(LEASE * 2 * self.rng.random() ** 2)
        for proxy in proxies:
            proxy.open = True

    async def _silence(self, proxies):
        """What was held back arrives late or, half the time, never."""
        for proxy in proxies:
            proxy.silent = True
        await asyncio.sleep(LEASE * self.rng.uniform(0.5, 4))
        lost = self.rng.random() < 0.5
        for proxy in proxies:
            proxy.silent = False
            if lost:
                proxy.cut()
