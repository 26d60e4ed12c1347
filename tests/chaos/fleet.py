"""The replicas, each with its own way to the servers, and the faults that befall them."""

import asyncio
import json
import shutil
import signal
from contextlib import AsyncExitStack
from pathlib import Path

from tests.chaos.servers import LEASE
from tests.harness.previous import previous_release
from tests.harness.waiting import until

TENANTS = {"acme": {"weight": 3}, "globex": {"max_concurrency": 12}, "initech": {}}
_PACK_CHANGES = {
    "shop/tools.py": ("amount: int)", 'amount: int, currency: str = "EUR")'),
    "desk/agents.yaml": ("percent: 30", "percent: 70"),
}
"""In each file, two texts that take each other's place."""


class Fleet(AsyncExitStack):
    """`start_replica` takes a name, the number of its machine, and its variables."""

    REDIS_FAULTS = ("cut_redis", "silent_redis")
    FAULTS = ("kill", "stall", "terminate", "cut_nats", "silent_nats", *REDIS_FAULTS, "change_pack")

    def __init__(self, folder, rng, servers, env, start_replica):
        super().__init__()
        self.rng, self._servers, self._start_replica = rng, servers, start_replica
        (folder / "tenants.json").write_text(json.dumps({"tenants": TENANTS}))
        self._packs = shutil.copytree(Path(__file__).parent / "packs", folder / "packs")
        self._env = env | {
            "GREENTIC_AW_WARM_PACKS": "*",
            "AW_SERVE_PACKS": str(self._packs),
            "AW_SERVE_TENANTS": str(folder / "tenants.json"),
            "AW_SERVE_RESULTS_STREAM": "outcomes",
            "AW_SERVE_LEASE_SECONDS": str(LEASE),
            "AW_SERVE_DRAIN_SECONDS": "0.05",
            "LAB": str(folder),
        }
        self._replicas, self.started = {}, []
        self._earlier = {}
        """The variables of each place that has yet to be upgraded."""
        self._awake = asyncio.Event()
        self._awake.set()

    async def open(self, count=3, earlier_release=None):
        """`earlier_release` is a commit, which the replicas run until `upgrade`."""
        if earlier_release:
            packs = self._packs.with_name("earlier-packs")
            shutil.copytree(self._packs, packs, ignore=shutil.ignore_patterns("desk"))
            env = previous_release(self._packs.with_name("earlier"), earlier_release)
            self._earlier = dict.fromkeys(range(count), env | {"AW_SERVE_PACKS": str(packs)})
        self._routes = [await self._servers.route() for _ in range(count)]
        await asyncio.gather(*map(self._start, range(count)))

    async def nobody_stalled(self):
        await self._awake.wait()

    async def _start(self, place):
        replica = self._start_replica(
            f"replica-{len(self.started)}",
            place,
            self._env | self._routes[place][0] | self._earlier.get(place, {}),
        )
        self.started.append(replica)
        self._replicas[place] = replica
        self.callback(replica.kill)
        await until(replica.is_ready, 120)

    def _any(self):
        return self.rng.randrange(len(self._routes))

    async def upgrade(self):
        """One replica after another, with time for old and new ones to share sessions. The second is killed."""
        for place in [*self._earlier]:
            del self._earlier[place]
            await (self.kill if place == 1 else self.terminate)(place)
            await asyncio.sleep(5 * LEASE * bool(self._earlier))

    async def kill(self, place=None):
        self._replicas[place := self._any() if place is None else place].kill()
        await self._start(place)

    async def terminate(self, place=None):
        replica = self._replicas[place := self._any() if place is None else place]
        assert await replica.terminate() == 0, f"{replica.name} failed as it stopped"
        await self._start(place)

    async def stall(self):
        self._awake.clear()
        (replica := self._replicas[self._any()]).signal(signal.SIGSTOP)
        await asyncio.sleep(LEASE * self.rng.uniform(1.5, 3))
        replica.signal(signal.SIGCONT)
        await replica.caught_up()
        self._awake.set()

    async def change_pack(self):
        """The refund tool gains or loses a parameter and a rollout's share changes, in one replica after another."""
        for name, versions in _PACK_CHANGES.items():
            source = (path := self._packs / name).read_text()
            path.write_text(source.replace(*sorted(versions, key=lambda version: version not in source)))
        for replica in self._replicas.values():
            replica.signal(signal.SIGHUP)
            await asyncio.sleep(self.rng.uniform(0, 0.5))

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
