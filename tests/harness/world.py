"""One test's own subjects, stream and keys on real servers, with a caller that uses only nats-py."""

import asyncio
import inspect
import json
import shutil
import subprocess
import uuid
from dataclasses import dataclass
from pathlib import Path

import nats
import pytest
from redis.asyncio import Redis

from aw_bridge import Client
from aw_ledger.packing import expand
from tests.harness.forked import Forked
from tests.harness.replica import AW_SERVE, Replica, clean_environment
from tests.harness.waiting import until

PACKS = Path(__file__).parent.parent / "packs"
EACH_SETUP = pytest.mark.parametrize(
    "setup", [{}, {"jetstream": " OFF "}, {"redis": ""}], ids=["default", "core", "memory"]
)


def expanded(stored):
    """Redis's answer, with each compressed value in it as it was written."""
    if isinstance(stored, dict):
        return {name: expanded(value) for name, value in stored.items()}
    return [*map(expanded, stored)] if isinstance(stored, list) else stored and expand(stored)


@dataclass
class Answer:
    headers: dict
    body: dict

    @property
    def code(self):
        return self.body["error"]["code"] if "error" in self.body else "ok"

    @property
    def output(self):
        return self.body["output"]

    @property
    def seen(self):
        """What the lab's model was shown, by the user's messages."""
        return json.loads(self.output["reply"])["asked"]

    @property
    def replayed(self):
        return self.headers.get("Aw-Replayed") == "true"


class World:
    def __init__(self, nats_url, redis_url, folder):
        self.name = self.root = self.stream = f"t{uuid.uuid4().hex[:10]}"
        self.nats_url, self.redis_url, self.folder = nats_url, redis_url, folder
        self.replicas, self.consoles, self.answers = [], [], []
        self.env = {
            "GREENTIC_EVENTS_NATS_URL": nats_url,
            "GREENTIC_AW_REDIS_URL": redis_url,
            "AW_SERVE_PACKS": str(PACKS),
            "AW_SERVE_SUBJECTS": self.root,
            "AW_SERVE_STREAM": self.stream,
            "AW_SERVE_REDIS_PREFIX": self.name,
            "AW_SERVE_LEASE_SECONDS": "2",
            "LAB": str(folder),
        }

    async def open(self, **options):
        async def ignore(_):
            pass

        self.nc = await nats.connect(
            self.nats_url.split(","),
            max_reconnect_attempts=-1,
            reconnect_time_wait=0.02,
            error_cb=ignore,
            **options,
        )
        self.js = self.nc.jetstream()
        await self.listen(f"{self.root}.response.v1")
        return self

    async def listen(self, subject):
        async def keep(message):
            self.answers.append(Answer(message.headers or {}, json.loads(message.data)))

        await self.nc.subscribe(subject, cb=keep)
        await self.nc.flush()

    async def close(self):
        for replica in self.replicas + self.consoles:
            replica.kill()
            print(replica.text[-6000:])
        if self.nc.is_connected:
            await self.nc.close()
        for replica in self.replicas + self.consoles:
            assert "Traceback" not in replica.text
            assert not replica.logged("unexpected error")

    def _environment(self, settings):
        names = {"nats": "GREENTIC_EVENTS_NATS_URL", "redis": "GREENTIC_AW_REDIS_URL"}
        names |= {"jetstream": "GREENTIC_AW_JETSTREAM", "warm": "GREENTIC_AW_WARM_PACKS"}
        named = {
            names.get(k, k if k.isupper() else f"AW_SERVE_{k.upper()}"): str(v) for k, v in settings.items()
        }
        return self.env | named

    def configure(self, **settings):
        self.env = self._environment(settings)

    def wait_for_redeliveries(self):
        """Have replicas keep a slot for a large request until it is back, and not only for some milliseconds."""
        names = ("REDELIVERY_SECONDS", "LONGEST_REDELIVERY")
        self.configure(CONSTANTS=json.dumps({f"aw_bridge.worker.aside.{name}": 20 for name in names}))

    def spawn(self, **settings):
        self.replicas.append(
            Replica(self._environment(settings), self.folder / f"replica-{len(self.replicas)}.log")
        )
        return self.replicas[-1]

    async def start(self, **settings):
        return await self.spawn(**settings).ready()

    async def start_many(self, count, **settings):
        return [await replica.ready() for replica in [self.spawn(**settings) for _ in range(count)]]

    async def restart_until(self, condition, at_most):
        """Keep one replica up, as a supervisor would, with at most that many starts."""
        for _ in range(at_most):
            process = self.spawn().process

            async def holds_or_died(process=process):
                held = condition()
                return "holds" if (await held if inspect.isawaitable(held) else held) else process.poll()

            if await until(holds_or_died) == "holds":
                return
        raise AssertionError(f"{at_most} replicas have died")

    async def cli(self, *args, stdin="", **settings):
        """The exit code, and standard output followed by standard error."""
        env = clean_environment() | self._environment(settings)
        given, out, err = (self.folder / f"cli-{uuid.uuid4().hex}" for _ in range(3))
        for path, text in ((given, stdin), (out, ""), (err, "")):
            path.write_text(text)
        if "PYTHONPATH" in settings:
            with given.open() as stdin, out.open("w") as stdout, err.open("w") as stderr:
                process = subprocess.Popen(
                    [AW_SERVE, *args], env=env, stdin=stdin, stdout=stdout, stderr=stderr
                )
        else:
            process = Forked([*map(str, args)], env, out, err, given)
        try:
            await until(lambda: process.poll() is not None, 100)
        finally:
            process.kill()
        assert "Traceback" not in err.read_text(), err.read_text()
        return process.returncode, (out.read_bytes() + err.read_bytes()).decode()

    def serve_agents(self, **agents):
        """In place of the lab's, but with its tools."""
        (pack := self.folder / "packs" / "own").mkdir(parents=True, exist_ok=True)
        shutil.copy(PACKS / "lab" / "tools.py", pack)
        for name, agent in agents.items():
            (pack / f"{name}.json").write_text(json.dumps(agent))
        self.configure(packs=pack.parent)

    def client(self, **options):
        return Client(self.nats_url, root=self.root, **options)

    def redis(self):
        return Redis.from_url(self.redis_url)

    async def send(
        self, target, text="hi", *, session=None, id=None, tenant=None, headers=None, fields=None, **input
    ):
        """Publish a request under a new correlation id, which is returned."""
        correlation = uuid.uuid4().hex
        headers = {
            "Greentic-Correlation-Id": correlation,
            "Greentic-Idempotency-Key": session or id or correlation,
            "Greentic-Dispatch-Id": correlation if id is None else id,
            **({"Greentic-Tenant": tenant} if tenant else {}),
        } | (headers or {})
        body = {"target": target, "input": {"user_text": text, **input}, **(fields or {})}
        await self.nc.publish(f"{self.root}.request.v1", json.dumps(body).encode(), headers=headers)
        return correlation

    def answers_to(self, correlation):
        return [a for a in self.answers if a.headers.get("Greentic-Correlation-Id") == correlation]

    async def answer(self, correlation):
        return (await until(lambda: self.answers_to(correlation), 60))[0]

    async def ask(self, *args, headers=None, fields=None, **kwargs):
        """With a deadline, it names an inbox: on a busy machine, a `timeout` is too late for the shared subject."""
        if "deadline_ms" in (fields or {}):
            await self.listen(inbox := self.nc.new_inbox())
            headers = {"Aw-Reply-To": inbox} | (headers or {})
        return await self.answer(await self.send(*args, headers=headers, fields=fields, **kwargs))

    async def operate(self, operation, session, **input):
        return await self.ask("any", session=session, fields={"operation": f"aw.{operation}"}, **input)

    async def act(self, kind, session, *, id=None, tenant=None, **input):
        """As a member of staff. `send` would take a `text` for the user's."""
        fields = {"operation": f"aw.{kind}", "input": {"by": "sam"} | input}
        return await self.ask("any", session=session, id=id, tenant=tenant, fields=fields)

    async def resume(self, parked, **input):
        park = parked.output["parked"]
        return await self.operate("resume", park["session_id"], park_id=park["id"], **input)

    async def key(self, kind):
        """The name of the only key of that kind: `journal:*`, say."""
        async with self.redis() as redis:
            (key,) = await redis.keys(f"{self.name}:{{*}}:{kind}" if kind else f"{self.name}:{{*}}")
            return key

    async def stored_text(self):
        """All that this world has in Redis."""
        read = {
            b"string": ("GET",),
            b"hash": ("HGETALL",),
            b"list": ("LRANGE", 0, -1),
            b"zset": ("ZRANGE", 0, -1),
        }
        async with self.redis() as redis:
            kinds = {key: read.get(await redis.type(key)) for key in await redis.keys(f"{self.name}:*")}
            return str(
                expanded(
                    [await redis.execute_command(how[0], key, *how[1:]) for key, how in kinds.items() if how]
                )
            )

    async def queued(self):
        return (await self.js.stream_info(self.stream)).state.messages

    async def looked_past(self, count):
        """Return once the running replicas have set that many aside."""

        async def enough():
            alive = [replica for replica in self.replicas if replica.process.poll() is None]
            return sum([await r.metric('aw_dispatches_total{outcome="set_aside"}') for r in alive]) >= count

        await until(enough)

    def limit(self, default=None, **tenants):
        """Write the tenants file."""
        (draft := self.folder / "tenants.new").write_text(
            json.dumps({"default": default, "tenants": tenants})
        )
        self.configure(tenants=draft.rename(self.folder / "tenants.yaml"))

    async def drained(self):
        """Return once every request is acked, and so every response has been sent and has arrived."""

        async def empty():
            return await self.queued() == 0

        await until(empty, 60)
        await self.nc.flush()
        await asyncio.sleep(0)

    async def dead_letters(self):
        return json.loads((await self.cli("dead", "list", "--json"))[1])

    def effects(self, tool=None, phase="start"):
        path = self.folder / "effects"
        lines = map(json.loads, path.read_text().split("\n")[:-1]) if path.exists() else ()
        return [line for line in lines if line["phase"] == phase and tool in (None, line["tool"])]

    def began(self, tool=None):
        """The text of each request that has started the tool, in order."""
        return [effect["text"] for effect in self.effects(tool)]

    async def running(self, tool, count=1):
        """Wait for that many starts of the tool, and return the replica that made the last."""
        await until(lambda: len(self.effects(tool)) >= count)
        pid = self.effects(tool)[-1]["pid"]
        return next(replica for replica in self.replicas if replica.pid == pid)

    def open_gate(self, name="gate"):
        (self.folder / name).touch()
