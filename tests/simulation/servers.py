"""The simulated servers, and the faults that befall them. Each fault returns once it has healed."""

import asyncio
from contextlib import AsyncExitStack

from tests.chaos.servers import LEASE
from tests.simulation.nats_model import NatsModel
from tests.simulation.redis_model import RedisModel, SentinelModel

_UNSAVED_SECONDS = 0.1
"""How much of its consumer's state a NATS server may lose."""


class Host:
    """A model in a process of its own. Stopping it drops its connections, and keeps its data."""

    def __init__(self, process, model):
        self.process, self.model = process, model
        self._listener = process.network.listen(process, model.connect)
        self.port = self._listener.port
        self.url = f"{'nats' if isinstance(model, NatsModel) else 'redis'}://127.0.0.1:{self.port}"

    def stop(self):
        self._listener.close()
        self.process.disconnect()

    def start(self):
        self._listener = self.process.network.listen(self.process, self.model.connect, self.port)


class Single(AsyncExitStack):
    """One NATS, which also has the faults of a cluster, and one Redis that keeps all it has acknowledged."""

    NATS_FAULTS = ("restart_nats", "kill_nats", "stall_nats", "move_leader")
    REDIS_FAULTS = ("kill_redis", "full_redis")
    FAILOVERS = ()

    def __init__(self, spawn, rng):
        """`spawn` makes a process with a given name."""
        super().__init__()
        self._spawn, self.rng, self._places = spawn, rng, 0

    async def open(self):
        process = self._spawn("nats")
        self.nats = [Host(process, NatsModel(process, self.rng))]
        self._jetstream = self.nats[0].model.jetstream
        self.master = Host(self._spawn("redis"), RedisModel())

    async def route(self):
        """A replica's own way to the servers: its variables, and its routes to NATS and to Redis."""
        place, self._places = self._places, self._places + 1
        env, redis = self._redis_access()
        to_nats, to_redis = (
            [h.process.network.route(place, h.port) for h in hosts] for hosts in (self.nats, redis)
        )
        return {"GREENTIC_EVENTS_NATS_URL": self.nats[0].url, **env}, to_nats, to_redis

    def _redis_access(self):
        return {"GREENTIC_AW_REDIS_URL": self.master.url}, [self.master]

    async def _a_while(self, leases):
        await asyncio.sleep(LEASE * leases * self.rng.random())

    async def nats_healed(self):
        while not self.caller.nc.is_connected:
            await asyncio.sleep(0.05)
        await asyncio.sleep(0.1)  # For its subscriptions to arrive

    async def restart_nats(self, forgets=0):
        self.nats[0].stop()
        await self._without_leader(forgets, acked_messages_return=self.rng.random() < 0.5)
        self.nats[0].start()
        await self.nats_healed()

    async def kill_nats(self):
        await self.restart_nats(self.rng.uniform(0, _UNSAVED_SECONDS))

    async def move_leader(self):
        await self._without_leader(self.rng.uniform(0, _UNSAVED_SECONDS / 10), acked_messages_return=True)

    async def _without_leader(self, forgets, acked_messages_return):
        self._jetstream.has_leader = False
        for consumer in self._jetstream.consumers:
            consumer.stop()
            consumer.forget(forgets, acked_messages_return=acked_messages_return)
        await self._a_while(1.5)
        self._jetstream.has_leader = True
        for consumer in self._jetstream.consumers:
            consumer.start(self.rng.random())

    async def stall_nats(self):
        self.nats[0].process.stall()
        await self._a_while(5)
        self.nats[0].process.resume()
        await self.nats_healed()

    async def kill_redis(self):
        self.master.stop()
        self.master.model.scripts.clear()
        await self._a_while(1.5)
        self.master.start()

    async def full_redis(self):
        self.master.model.data.full = True
        await self._a_while(2.5)
        self.master.model.data.full = False


class Replicated(Single):
    """Two Redis servers under three sentinels."""

    FAILOVERS = ("planned_failover", "forced_failover", "lagging_failover", "silent_master", "split_brain")
    REDIS_FAULTS = (*FAILOVERS, "lag", "full_redis")

    async def open(self):
        await super().open()
        self.standby, self._epoch = Host(self._spawn("redis"), RedisModel()), 0
        self.sentinels = [Host(self._spawn("sentinel"), SentinelModel(self.master.port)) for _ in range(3)]
        self._attach_standby()

    def _redis_access(self):
        """Some replicas are cut off from all of Redis at once, and others only from the sentinels."""
        addresses = ",".join(f"127.0.0.1:{host.port}" for host in self.sentinels)
        env = {"GREENTIC_AW_REDIS_URL": "redis://main", "AW_SERVE_REDIS_SENTINELS": addresses}
        return env, self.sentinels + self.rng.choice(([], [self.master, self.standby]))

    def _attach_standby(self):
        master, standby = self.master.model, self.standby.model
        self.standby.process.disconnect()
        standby.data, standby.is_replica, standby.has_replica, standby.replicated = (
            master.data,
            True,
            False,
            None,
        )
        master.has_replica = master.has_had_replica = True

    def _begin_lag(self):
        self.master.model.replicated = self.master.model.data.snapshot()

    async def lag(self):
        self._begin_lag()
        await self._a_while(2.5)
        self.master.model.replicated = None

    async def planned_failover(self):
        await self._fail_over(after=0)
        await self._heal()

    async def forced_failover(self):
        self.master.stop()
        await self._fail_over(after=1)
        self.standby.model.has_had_replica = False
        self.standby.start()  # As a master, with its old data
        await self._heal()

    async def lagging_failover(self):
        """The master's last writes never reach its replica."""
        self._begin_lag()
        await self._a_while(1)
        await self.forced_failover()

    async def silent_master(self):
        self.master.process.stall()
        await self._fail_over(after=1)
        await self._a_while(1)
        self.standby.process.resume()
        await self._heal()

    async def split_brain(self):
        """Our replicas can still reach the master, while its replica and the sentinels can't."""
        self._begin_lag()
        await self._fail_over(after=1)
        await self._heal()

    async def _fail_over(self, after):
        """One sentinel leads, and the others learn of it later. The old master goes on as a master."""
        leader, *others = (host.model for host in self.rng.sample(self.sentinels, 3))
        await asyncio.sleep(after)
        leader.failing_over = True
        await self._a_while(0.3)
        old, new = self.master.model, self.standby.model
        new.data, new.is_replica, new.has_had_replica = old.replicated or old.data.snapshot(), False, True
        old.has_replica, old.replicated = False, None
        self.master, self.standby, self._epoch = self.standby, self.master, self._epoch + 1
        await self._a_while(0.3)
        leader.named_port, leader.epoch = self.master.port, self._epoch
        for sentinel in (*others, leader):
            await self._a_while(0.3)
            sentinel.switch(self.master.port, self._epoch)

    async def _heal(self):
        await asyncio.sleep(self.rng.uniform(0.5, 3))
        self._attach_standby()
        await asyncio.sleep(1)  # As long as the sentinels take to accept it
