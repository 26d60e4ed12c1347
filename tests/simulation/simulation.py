"""The fault harness's storm, with its replicas, servers and provider simulated."""

import asyncio
import random
import signal
from concurrent.futures import Future
from datetime import UTC, datetime

import structlog

import aw_serve
from aw_serve.sessions.watchdog import Watchdog
from tests.chaos.sabotage import SABOTAGES
from tests.chaos.storm import Storm
from tests.harness.waiting import until
from tests.simulation import servers
from tests.simulation.network import Network
from tests.simulation.scheduler import Process


class SimulatedReplica:
    """As much of `tests.harness.replica.Replica` as the fleet uses."""

    def __init__(self, process):
        self.process, self.name = process, process.name
        self._serving = process.create_task(aw_serve.serve())

    def lines(self):
        return self.process.log

    def logged(self, event):
        return [line for line in self.process.log if line["event"] == event]

    async def is_ready(self):
        assert not self._serving.done(), f"{self.name} has stopped: {self._serving.exception()!r}"
        return bool(self.logged("serving"))

    async def caught_up(self):
        await asyncio.sleep(0.01)

    def signal(self, number):
        own = {signal.SIGSTOP: self.process.stall, signal.SIGCONT: self.process.resume}
        own[number]() if number in own else self.process.call_soon(self.process.signal_handlers[number])

    async def terminate(self):
        self.signal(signal.SIGTERM)
        await until(self._serving.done, 90)
        self.kill()
        return self._serving.exception() or 0

    def kill(self):
        self.process.kill()


class Simulation(Storm):
    def __init__(self, scheduler, folder, plan, conditions, tell):
        super().__init__(folder, plan, tell)
        self._scheduler, self._conditions = scheduler, conditions
        self._clocks = random.Random(f"{plan.seed} clocks")
        self.network = Network(random.Random(f"{plan.seed} network"), conditions.latency, conditions.spike)
        scheduler.main.network = self.network
        structlog.configure([self._keep_line], wrapper_class=structlog.make_filtering_bound_logger("info"))
        Watchdog.run = lambda _: asyncio.sleep(0)  # No code blocks a simulated loop.
        if plan.sabotage:
            SABOTAGES[plan.sabotage]()

    def _keep_line(self, _logger, _level, line):
        true_time = self._scheduler.main.wall_time()
        self._scheduler.current.log.append(
            line | {"timestamp": datetime.fromtimestamp(true_time, UTC).isoformat()}
        )
        raise structlog.DropEvent

    def _spawn(self, name, **options):
        skew = self._clocks.uniform(-1, 1) * self._plan.skew / 2
        return Process(self._scheduler, name, network=self.network, skew=skew, **options)

    def new_servers(self, rng):
        return (servers.Replicated if self._plan.replicated else servers.Single)(self._spawn, rng)

    async def start_database(self, stack):
        from tests.simulation.database import Database  # Other seeds needn't load SQLAlchemy.

        return Database(self._folder, self.network, self._scheduler)

    async def start_provider(self, stack):
        self._spawn("provider").create_task(self.provider._serve(url := Future()))
        self.provider.url = (await until(lambda: url.done() and url)).result()

    def start_replica(self, name, place, env):
        """Each reaches the provider at an address of its own, so that none shares what it learns of an outage."""
        number = next(self._scheduler.pids)
        address = self.provider.url.replace("127.0.0.1", f"127.1.{number // 250}.{number % 250 + 1}")
        env = env | {"AW_SERVE_HTTP": "off", "OPENAI_BASE_URL": f"{address}/v1"}
        return SimulatedReplica(self._spawn(name, place=place, environ=env))

    def unexpected_errors(self):
        return [*super().unexpected_errors(), *self._scheduler.errors]
