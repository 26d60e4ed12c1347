"""The two programs that `scripts/setup-greentic` builds from Greentic's crates."""

import asyncio
import json
import os
from pathlib import Path

import yaml

from tests.harness.replica import Replica, clean_environment
from tests.harness.waiting import until

BUILT = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache") / "aw-serve/greentic/target/release"
CANNED_ANSWERS = 64
"""Greentic's canned model fails once it has answered this many times."""


def start_their_worker(env, log_path):
    """Its agent is `greeter`, and it knows the tenant `acme` with the env `prod`, and `default` with `default`."""
    return Replica(env | {"HOME": str(log_path.parent)}, log_path, [BUILT / "aw-serve"])


class Runner:
    """Runs one flow: a node that asks an agent, and then a node that publishes what it was given."""

    def __init__(self, world):
        self._world, self._events, self.requests, self.moved_on = world, [], [], []

    async def start(self, node):
        after = {"await": False, "input": {"response": "{{entry}}"}}
        nodes = {
            "ask": node | {"routing": [{"to": "after"}]},
            "after": {"sorla.call": after, "operation": "note", "routing": "out"},
        }
        (folder := self._world.folder / "runner").mkdir()
        (flow := folder / "chat.ygtc").write_text(
            yaml.safe_dump({"id": "chat", "type": "messaging", "start": "ask", "nodes": nodes})
        )
        await self._world.nc.subscribe("greentic.*.request.v1", cb=self._keep)
        await self._world.nc.flush()
        self._process = await asyncio.create_subprocess_exec(
            *(BUILT / "caller", self._world.nats_url, folder, flow),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env=clean_environment() | {"HOME": str(folder)},
        )
        self._reading = asyncio.create_task(self._read())
        await self._next("ready", 0)

    async def close(self):
        self._process.stdin.close()
        await self._reading
        assert await self._process.wait() == 0

    async def say(self, text):
        """Give the flow a user's message, and return once it has done all that it can without a response."""
        message = {
            "tenant": "acme",
            "pack_id": "shop",
            "flow_id": "chat",
            "session_hint": "acme:web:chat:c1:ann",
            "provider": "web",
            "channel": "chat",
            "conversation": "c1",
            "user": "ann",
            "reply_scope": {"conversation": "c1"},
            "payload": {"text": text},
        }
        handled = len(self._reported("handled"))
        self._process.stdin.write(f"{json.dumps(message)}\n".encode())
        await self._next("handled", handled)

    async def ask(self, text):
        """The response that the flow was resumed with."""
        resumed = len(self._reported("resumed"))
        await self.say(text)
        return await self.response(resumed)

    async def response(self, number=0):
        event = await self._next("resumed", number)
        assert event["error"] is None
        return event["response"]

    async def counts(self):
        """The requests for an agent, the responses, and the times that the flow moved on, once all is quiet.

        A second response would start the flow again, and so show as one more request.
        """
        await self._world.drained()
        await until(lambda: len(self._reported("resumed")) == len(self._world.answers))
        await until(lambda: self.moved_on)
        await self._world.drained()
        return len(self.requests), len(self._world.answers), len(self.moved_on)

    async def _keep(self, message):
        body = json.loads(message.data)
        if message.subject == "greentic.sorla.request.v1":
            self.moved_on.append(body["input"]["response"])
        elif not body.get("operation", "").startswith("aw."):
            self.requests.append(message)

    async def _read(self):
        async for line in self._process.stdout:
            self._events.append(json.loads(line))

    def _reported(self, kind):
        return [event for event in self._events if event["event"] == kind]

    async def _next(self, kind, number):
        await until(lambda: self._reported(kind)[number:] or self._reading.done(), 60)
        assert self._reported(kind)[number:], "the runner has stopped"
        return self._reported(kind)[number]
