"""Fresh servers, one worker process, and a closed-loop load. Linux only."""

import asyncio
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from aw_bridge.connection.access import NatsAccess
from aw_bridge.connection.link import connect
from aw_bridge.connection.socket import Socket
from aw_bridge.jetstream.api import Json, api
from aw_bridge.jetstream.topology import Topology, ensure_queue, find_consumer
from aw_bridge.protocol.frames import Frame, head_of
from aw_serve.local_servers import nats_server, redis_server
from bench.workload import QUESTION
from tests.harness.replica import AW_SERVE, Replica

Figures = dict[str, float]
HERE = Path(__file__).parent
TIMEOUT_SECONDS = 300


@dataclass
class Sample:
    """The result of one load. CPU is in microseconds for one dispatch."""

    cpu: float
    redis_cpu: float
    p50_ms: float


def cpu_seconds(pid: int) -> float:
    """A process's CPU time so far: user and system, over all its threads."""
    return time.clock_gettime((~pid << 3) | 2)


def megabytes(pid: int, field: str = "VmRSS") -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) / 1024


def peers_python() -> Path:
    """Install the peers in a virtual environment of their own, inside ours, and return its Python."""
    home = HERE.parent / ".venv" / "peers"
    subprocess.run([sys.executable, "-m", "venv", home], check=True)
    subprocess.run(
        [home / "bin" / "pip", "install", "-q", "-r", HERE / "peers" / "requirements.txt"], check=True
    )
    return home / "bin" / "python"


def ratios(ours: Iterable[float], theirs: Iterable[float]) -> list[float]:
    """The ratio in each round, since the machine's speed changes less within a round than between rounds."""
    return [one / other for one, other in zip(ours, theirs, strict=True)]


def _dispatch_of(response: Frame) -> bytes:
    """Greentic's worker doesn't echo the dispatch id. A request with no session has it in its correlation id too."""
    headers = response.headers
    return headers.get(b"greentic-dispatch-id") or headers[b"greentic-correlation-id"].split(b":")[3]


class Rig:
    def __init__(
        self,
        stack: AsyncExitStack,
        folder: Path,
        env: dict[str, str],
        redis_pid: int,
        nats_pid: int,
        socket: Socket,
    ):
        self.folder, self.env, self.redis_pid, self.nats_pid = folder, env, redis_pid, nats_pid
        self._stack, self._socket = stack, socket
        self._waiting: dict[bytes, asyncio.Future[bytes]] = {}
        self._numbers, self._sent = itertools.count(), 0
        self._inbox = socket.listen(self.on_frame)
        self.on_event: Callable[[bytes], None] | None = None

    def start(self, worker: str = "aw-serve", args: Sequence[str] = (), **env: str) -> Replica:
        command = (
            [AW_SERVE, *args] if worker == "aw-serve" else [sys.executable, HERE / "workers" / f"{worker}.py"]
        )
        self.worker = Replica(self.env | env, self.folder / f"worker-{next(self._numbers)}.log", command)
        self._stack.callback(self.worker.kill)
        return self.worker

    def start_helper(self, name: str, *args: str) -> str:
        """Start a provider in a process of its own, and return its address."""
        command = [sys.executable, "-m", f"bench.workers.{name}", *args]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=HERE.parent)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process.stdout.readline().strip()

    def on_frame(self, frame: Frame) -> None:
        if b"Aw-Event" in frame.head:
            if self.on_event:
                self.on_event(frame.body)
        elif answer := self._waiting.pop(_dispatch_of(frame), None):
            answer.set_result(frame.body)

    def send(
        self,
        agent: str,
        session: str | None = None,
        text: str = QUESTION,
        stream: bool = False,
        tenant: str = "acme",
        **fields: object,
    ) -> asyncio.Future[bytes]:
        """Send a request as the flow runner makes it, and return the future of its response."""
        dispatch = b"%032x" % next(self._numbers)
        key = b"acme:web:chat:%b::pack=p::flow=f" % (session.encode() if session else dispatch)
        headers = {
            b"Greentic-Correlation-Id": key,
            b"Greentic-Idempotency-Key": key,
            b"Greentic-Dispatch-Id": dispatch,
            b"Greentic-Tenant": tenant.encode(),
            b"Greentic-Env": b"prod",
        }
        if stream:
            headers |= {b"Aw-Reply-To": self._inbox, b"Aw-Stream": b"true"}
        body = {
            "target": agent,
            "operation": "",
            "mode": "await",
            "input": {"user_text": text},
            "deadline_ms": 300_000,
            **fields,
        }
        self._socket.send(b"greentic.agentic.request.v1", json.dumps(body).encode(), head_of(headers.items()))
        self._sent += 1
        self._waiting[dispatch] = asyncio.get_running_loop().create_future()
        return self._waiting[dispatch]

    async def flood(
        self, agent: str, tenants: Iterable[str], **fields: object
    ) -> list[asyncio.Future[bytes]]:
        """Send a request for each of `tenants`, each in a new session. Returns once the stream has them all."""
        answers = []
        for tenant in tenants:
            await self._socket.drain()
            answers.append(self.send(agent, tenant=tenant, **fields))
            if len(answers) % 2000 == 0:
                await self._stored()
        await self._stored()
        return answers

    async def _stored(self) -> None:
        while (await api(self._socket, f"STREAM.INFO.{Topology().stream}"))["state"]["last_seq"] < self._sent:
            await asyncio.sleep(0.005)

    async def consumer(self) -> Json:
        return await find_consumer(self._socket, Topology())

    async def send_large(self, agent: str, session: str | None, size: int) -> asyncio.Future[bytes]:
        await self._socket.drain()
        return self.send(agent, session, "x" * size)

    async def load(
        self,
        agent: str,
        count: int,
        callers: int = 64,
        *,
        turns: int = 5,
        sessions: str = "",
        stream: bool = False,
    ) -> Sample:
        """Send `count` requests, one at a time from each caller, with `turns` in each session.

        `sessions` is a prefix for the sessions' names, so that a later load can continue them.
        """
        name, latencies = sessions or f"s{next(self._numbers)}", []
        expected = b'"max_iterations"' if agent.startswith("steps") else b'"ok":true'

        async def call(caller: int) -> None:
            for turn in range(count // callers):
                began = time.perf_counter()
                body = await self.send(agent, f"{name}-{caller}-{turn // turns}", stream=stream)
                latencies.append(time.perf_counter() - began)
                assert expected in body.replace(b" ", b""), body

        pids = (self.worker.pid, self.redis_pid)
        before = [cpu_seconds(pid) for pid in pids]
        await asyncio.wait_for(asyncio.gather(*map(call, range(callers))), TIMEOUT_SECONDS)
        worker, redis = (
            (cpu_seconds(pid) - was) / len(latencies) * 1e6 for pid, was in zip(pids, before, strict=True)
        )
        return Sample(worker, redis, statistics.median(latencies) * 1000)


@asynccontextmanager
async def rig() -> AsyncIterator[Rig]:
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="aw-bench-")))
        nats, redis = stack.enter_context(nats_server(folder)), stack.enter_context(redis_server(folder))
        socket = await stack.enter_async_context(aclosing(await connect(NatsAccess((nats.url,)))))
        await ensure_queue(socket, Topology())
        env = {
            "GREENTIC_EVENTS_NATS_URL": nats.url,
            "GREENTIC_AW_REDIS_URL": redis.url,
            "AW_SERVE_PACKS": str(HERE / "pack"),
        }
        made = Rig(stack, folder, env, redis.process.pid, nats.process.pid, socket)
        await socket.subscribe("greentic.agentic.response.v1", made.on_frame)
        yield made
