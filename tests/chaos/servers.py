"""NATS and Redis, alone or replicated, and the faults that befall them. Each fault returns once it has healed."""

import asyncio
import signal
from contextlib import AsyncExitStack, suppress

import nats
from redis.asyncio import Redis
from redis.exceptions import RedisError

from aw_serve.local_servers import LocalServer, free_port, nats_server, redis_server
from tests.harness.proxy import Proxy
from tests.harness.topologies import nats_cluster
from tests.harness.waiting import until

LEASE = 1
STREAMS = ("greentic-agentic", "greentic-agentic-dead", "outcomes", "audit")
_HEALING_SECONDS = 120
_DOWN_AFTER_MS = 1000


class Servers(AsyncExitStack):
    NATS_FAULTS = ("restart_nats", "kill_nats")
    caller = None
    """Set once there is one."""

    def __init__(self, folder, rng):
        super().__init__()
        self.folder, self.rng = folder, rng

    async def _a_while(self, leases):
        await asyncio.sleep(LEASE * leases * self.rng.random())

    def _ask(self, server):
        client = Redis(
            host="127.0.0.1", port=server.port, socket_timeout=5, retry=None, decode_responses=True
        )
        self.push_async_callback(client.aclose)
        return client

    async def _restart(self, server, how):
        server.process.send_signal(how)
        await asyncio.to_thread(server.process.wait)
        await self._a_while(1.5)
        await asyncio.to_thread(server.start)

    async def _fill(self, redis):
        await redis.config_set("maxmemory", 1)
        await self._a_while(2.5)
        await redis.config_set("maxmemory", 0)

    async def restart_nats(self):
        await self._restart(self.rng.choice(self.nats), signal.SIGTERM)
        await self.nats_healed()

    async def kill_nats(self):
        await self._restart(self.rng.choice(self.nats), signal.SIGKILL)
        await self.nats_healed()

    async def nats_healed(self):
        """Each server passes messages on to the caller, and each copy of a stream or consumer is up to date."""

        behind = {}

        async def current():
            with suppress(nats.errors.Error):
                infos = [await self.caller.js.stream_info(name) for name in STREAMS]
                infos.append(await self.caller.js.consumer_info(STREAMS[0], "agentic-workers"))
                groups = {info.config.name: info.cluster for info in infos if len(self.nats) > 1}
                behind.clear()
                behind.update(
                    (name, g)
                    for name, g in groups.items()
                    if not g.leader or not all(c.current for c in g.replicas)
                )
                return not behind

        try:
            await until(current, _HEALING_SECONDS)
        except AssertionError:
            raise AssertionError(f"NATS didn't heal: {behind or 'it gives no answer'}") from None
        for server in self.nats:
            await until(lambda: _echoes(server.url), _HEALING_SECONDS)


async def _echoes(url):
    with suppress(OSError, nats.errors.Error):
        async with await nats.connect(
            url, allow_reconnect=False, max_reconnect_attempts=1, error_cb=_ignore
        ) as nc:
            return await nc.request("caller.echo", timeout=1)


async def _ignore(_):
    pass


class Single(Servers):
    REDIS_FAULTS = ("kill_redis", "full_redis")
    FAILOVERS = ()

    async def open(self):
        self.nats = [self.enter_context(nats_server(self.folder))]
        durable = ("--appendonly", "yes", "--appendfsync", "always")
        self.redis = self.enter_context(redis_server(self.folder, *durable))
        self._redis = self._ask(self.redis)

    async def route(self):
        """A replica's own way to the servers: its variables, and its proxies to NATS and to Redis."""
        to_nats, to_redis = [await self.enter_async_context(Proxy(s.url)) for s in (*self.nats, self.redis)]
        return (
            {"GREENTIC_EVENTS_NATS_URL": to_nats.url, "GREENTIC_AW_REDIS_URL": to_redis.url},
            [to_nats],
            [to_redis],
        )

    async def kill_redis(self):
        await self._restart(self.redis, signal.SIGKILL)

        async def loaded():
            with suppress(RedisError):
                return await self._redis.ping()

        await until(loaded)

    async def full_redis(self):
        await self._fill(self._redis)


class Replicated(Servers):
    """Three NATS servers. Two Redis servers under three sentinels, each known to all by a proxy's address."""

    NATS_FAULTS = (*Servers.NATS_FAULTS, "stall_nats", "move_leader")
    FAILOVERS = ("planned_failover", "forced_failover", "lagging_failover", "silent_master", "split_brain")
    REDIS_FAULTS = (*FAILOVERS, "lag", "full_redis")

    async def open(self):
        self.nats = [*self.enter_context(nats_cluster(self.folder, "--no_advertise")).values()]
        self.redis, self.fronts = [], []
        for port in (free_port(), free_port()):
            self.fronts.append(front := await self.enter_async_context(Proxy(f"redis://127.0.0.1:{port}")))
            options = ["--appendonly", "yes", "--repl-diskless-sync-delay", "0"]
            options += ["--replica-announce-port", str(front.port)]
            self.redis.append(self.enter_context(redis_server(self.folder, *options, port=port)))
        self._redis, self._master = [*map(self._ask, self.redis)], 0
        await self._redis[1].replicaof("127.0.0.1", self.fronts[0].port)
        self.sentinels = [self._sentinel(free_port()) for _ in range(3)]
        self._sentinels = [*map(self._ask, self.sentinels)]
        for sentinel in self._sentinels:  # Its own pace would make each failover last twenty seconds.
            periods = ("info-period", 500, "publish-period", 500, "ping-period", 200, "tilt-period", 1000)
            await sentinel.execute_command("SENTINEL", "DEBUG", *periods)
        await self._redis_healed()

    def _sentinel(self, port):
        (config := self.folder / f"sentinel-{port}.conf").write_text(
            f"bind 127.0.0.1\nport {port}\nsentinel monitor main 127.0.0.1 {self.fronts[0].port} 2\n"
            f"sentinel down-after-milliseconds main {_DOWN_AFTER_MS}\nsentinel failover-timeout main 2000\n"
        )
        command = ["redis-server", str(config), "--sentinel"]
        return self.enter_context(LocalServer(command, "sentinel", port, self.folder))

    async def route(self):
        """Its proxies to Redis lead only to the sentinels, since they give out the master's address."""
        to_nats = [await self.enter_async_context(Proxy(server.url)) for server in self.nats]
        to_redis = [await self.enter_async_context(Proxy(server.url)) for server in self.sentinels]
        env = {
            "GREENTIC_EVENTS_NATS_URL": ",".join(proxy.url for proxy in to_nats),
            "GREENTIC_AW_REDIS_URL": "redis://main",
            "AW_SERVE_REDIS_SENTINELS": ",".join(f"127.0.0.1:{proxy.port}" for proxy in to_redis),
            "AW_SERVE_STREAM_REPLICAS": "3",
        }
        return env, to_nats, to_redis

    async def stall_nats(self):
        (server := self.rng.choice(self.nats)).process.send_signal(signal.SIGSTOP)
        await self._a_while(5)
        server.process.send_signal(signal.SIGCONT)
        await self.nats_healed()

    async def move_leader(self):
        which = self.rng.choice(["CONSUMER.LEADER.STEPDOWN.{}.agentic-workers", "STREAM.LEADER.STEPDOWN.{}"])
        with suppress(nats.errors.Error):
            await self.caller.nc.request(f"$JS.API.{which.format(STREAMS[0])}", timeout=2)
        await self.nats_healed()

    async def planned_failover(self):
        async def accepted():
            with suppress(RedisError):
                return await self.rng.choice(self._sentinels).execute_command("SENTINEL", "FAILOVER", "main")

        await until(accepted)
        await self._failed_over()
        await self._redis_healed()

    async def forced_failover(self):
        server, front = self.redis[self._master], self.fronts[self._master]
        server.stop()
        front.cut()
        front.silent_to = None
        await self._failed_over()
        await asyncio.to_thread(server.start)  # As a master, with its old data
        await self._redis_healed()

    async def lagging_failover(self):
        """The master's last writes never reach its replica."""
        self.fronts[self._master].silent_to = (b"REPLCONF",)
        await self._a_while(1)
        await self.forced_failover()

    async def silent_master(self):
        await self._partition((b"",))

    async def split_brain(self):
        """Our replicas can still reach the master, while its replica and the sentinels can't."""
        await self._partition((b"REPLCONF", b"sentinel-"))

    async def lag(self):
        self.fronts[self._master].silent_to = (b"REPLCONF",)
        await self._a_while(2.5)
        self.fronts[self._master].silent_to = None
        await self._redis_healed()

    async def full_redis(self):
        await self._fill(self._redis[self._master])

    async def _partition(self, greetings):
        (front := self.fronts[self._master]).silent_to = greetings
        await self._failed_over()
        await self._a_while(1)
        front.silent_to = None
        await self._redis_healed()

    async def _named(self):
        """The ports that the sentinels give for the master."""
        asked = (s.execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main") for s in self._sentinels)
        return {int(port) for _, port in await asyncio.gather(*asked)}

    async def _failed_over(self):
        async def moved():
            return await self._named() == {self.fronts[1 - self._master].port}

        await until(moved, _HEALING_SECONDS)

    async def _redis_healed(self):
        async def healed():
            ports, named = [front.port for front in self.fronts], await self._named()
            self._master = ports.index(min(named))
            with suppress(RedisError):
                master, replica = self._redis[self._master], self._redis[1 - self._master]
                if len(named) > 1 or (await replica.info("replication")).get("master_link_status") != "up":
                    return False
                for sentinel in self._sentinels:
                    about, (known,) = (
                        await sentinel.sentinel_master("main"),
                        await sentinel.sentinel_slaves("main") or [{}],
                    )
                    if (
                        about["flags"],
                        about["num-other-sentinels"],
                        known.get("flags"),
                        known.get("master-link-status"),
                    ) != ("master", 2, "slave", "ok"):
                        return False
                async with master.pipeline(transaction=False) as calls:
                    return (await calls.set("mark", 1).execute_command("WAIT", 1, 100).execute())[1]

        await until(healed, _HEALING_SECONDS)
