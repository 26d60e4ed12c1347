"""Lives stories at a steady rate, while faults befall the replicas and, at the same time, the servers."""

import asyncio
import itertools
import json
import math
import random
import time
from collections import Counter
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

import nats

from aw_mock import FakeProvider
from tests.chaos.account import account_of
from tests.chaos.caller import Caller
from tests.chaos.checker import check, records_of
from tests.chaos.fleet import TENANTS, Fleet
from tests.chaos.seen import Session, doubt_in
from tests.chaos.servers import Replicated, Single
from tests.chaos.stories import STORIES, Conversation
from tests.harness.waiting import until

MOST_AT_ONCE = 150
"""Stories. Past that, new ones wait, as callers would."""
_WAVERING = [*({"tool_calls": [{"name": "pay", "args": {"step": step}}]} for step in (1, 2)), "Done."]


@dataclass
class Plan:
    dispatches: int
    faults: int
    """It goes on until it has had both."""
    seed: int = 1
    replicated: bool = False
    rate: float = 30
    """Stories a second."""
    replicas: int = 3
    slots: int = 256
    stories: tuple[str, ...] = ()
    kinds: tuple[str, ...] = ()
    """Of fault. None of either means all."""
    steady_nats: bool = False
    """No NATS server fails, so callers miss no response, and may make up for none."""
    sabotage: str | None = None
    patience: float = 600
    """How long it waits with nothing new. A request that is set aside, and whose hint is lost, may take so long."""


class Storm:
    def __init__(self, folder, plan, tell=lambda _: None):
        self._folder, self._plan, self._tell = folder, plan, tell
        self._rng, self._inflicted = random.Random(plan.seed), Counter()
        self._talks, self._living, self._doubts = {}, {}, set()
        self._dispatches = self._counted = 0
        (folder / "effects").touch()
        self.caller = Caller(folder / "effects")
        self.caller.on_body = self._look_for_doubt

    async def run(self):
        """Its figures, and for each check what failed it."""
        began, trouble = time.monotonic(), ()
        async with AsyncExitStack() as stack:
            await self._open(stack)
            async with asyncio.TaskGroup() as self._tasks:
                following = [
                    self._tasks.create_task(f())
                    for f in (self.caller.follow_outcomes, self.caller.follow_effects)
                ]
                try:
                    await self._rage()
                except* AssertionError as stopped:
                    self._tell(f"It stops early: {(trouble := stopped.exceptions)[0]}")
                queued = await self._settle()
                self.caller.on_body = lambda *_: None
                while left := [task for task in (*following, *self._living) if task.cancel()]:
                    await asyncio.wait(left, timeout=0.1)  # nats-py can swallow a cancellation.
        self.caller.read_effects()
        records = records_of(seen := self.caller.seen)
        failed = check(records)
        accounts = self._account_for(failed, records)
        failed["faults that never healed"] = [*trouble]
        failed["left in the queue"] = [*range(queued)]
        failed["unexpected errors"] = [
            line for r in self.fleet.started for line in r.logged("unexpected error")
        ]
        if any(failed.values()):
            accounts += map(str, [*trouble, *failed["unexpected errors"]])
            (self._folder / "broken.txt").write_text("\n\n".join(accounts) + "\n")
        figures = {
            "dispatches": self._count(),
            "duplicates sent": sum(r.copies - 1 for r in seen.requests.values() if not r.only_reads),
            "sessions": len(seen.codes),
            "writes": len(seen.effects),
            "writes in doubt": len(self._doubts),
            "faults": self._inflicted.total(),
            **{f"fault: {fault}": count for fault, count in sorted(self._inflicted.items())},
            "seconds": round(time.monotonic() - began),
        }
        return figures, failed

    async def _rage(self):
        """It stops with an AssertionError if a fault doesn't heal, or the stories don't get on."""
        at_servers = (*self.servers.NATS_FAULTS * (not self._plan.steady_nats), *self.servers.REDIS_FAULTS)
        async with asyncio.TaskGroup() as group:
            load = group.create_task(self._load())
            await asyncio.wait(
                [
                    group.create_task(self._inflict_all(self._on_replicas, Fleet.FAULTS, 0.5)),
                    group.create_task(self._inflict_all(self._on_servers, at_servers, 2)),
                ]
            )
            await until(lambda: self._count() >= self._plan.dispatches, math.inf)
            load.cancel()

    def _account_for(self, failed, records):
        if not any(failed.values()):
            return []
        logs = {
            r.log_path.stem: [json.loads(line) for line in r.text.split("\n")[:-1] if line[:1] == "{"]
            for r in self.fleet.started
        }
        return [
            f"{name}: {account_of(s, records[s], logs)}" for name, found in failed.items() for s in found[:10]
        ]

    async def _open(self, stack):
        plan, seeded = self._plan, lambda name: random.Random(f"{self._plan.seed} {name}")
        self._provider = stack.enter_context(FakeProvider(_WAVERING))
        self.servers = await stack.enter_async_context(
            (Replicated if plan.replicated else Single)(self._folder, seeded("servers"))
        )
        await self.servers.open()
        env = {"OPENAI_BASE_URL": f"{self._provider.url}/v1", "AW_SERVE_CONCURRENCY": str(plan.slots)}
        self.fleet = await stack.enter_async_context(
            Fleet(self._folder, seeded("fleet"), self.servers, env, plan.sabotage)
        )
        await self.fleet.open(plan.replicas)
        await self.caller.open([server.url for server in self.servers.nats])
        stack.push_async_callback(self.caller.nc.close)
        self.servers.caller = self.caller
        await self.servers.nats_healed()

    def _count(self):
        """Requests that only read aren't counted."""
        requests = self.caller.seen.requests
        self._dispatches += sum(not requests[f"d{n}"].only_reads for n in range(self._counted, len(requests)))
        self._counted = len(requests)
        return self._dispatches

    async def _load(self):
        """The tenants use the same session ids."""
        names = self._plan.stories or [*STORIES]
        for number, tenant in enumerate(itertools.cycle(TENANTS)):
            session, rng = Session(tenant, f"s{number // len(TENANTS)}"), random.Random(self._rng.random())
            story = rng.choice(names)
            self._talks[session] = talk = Conversation(self.caller, session, rng)
            self._begin(talk.live(STORIES[story]), story)
            if story == "team" and rng.random() < 0.3:
                rng.choice((self._provider.cut, lambda: self._provider.fail(503)))()
            await asyncio.sleep(rng.expovariate(self._plan.rate))
            await until(lambda: len(self._living) < MOST_AT_ONCE, self._plan.patience)

    def _begin(self, work, story):
        self._living[task := self._tasks.create_task(work)] = story
        task.add_done_callback(self._living.pop)

    def _look_for_doubt(self, request, body):
        if (output := doubt_in(body)) and output["parked"]["id"] not in self._doubts:
            self._doubts.add(output["parked"]["id"])
            self._begin(self._talks[request.session].reconcile(output, self.fleet.nobody_stalled), "queue")

    async def _inflict_all(self, inflict, kinds, pause):
        """Each kind in turn, in ever new orders."""
        rng = random.Random(f"{self._plan.seed} {kinds}")
        kinds = [kind for kind in kinds if kind in (self._plan.kinds or kinds)]
        while kinds:
            for fault in rng.sample(kinds, len(kinds)):
                await asyncio.sleep(pause * rng.uniform(0.5, 1.5))
                if self._inflicted.total() >= self._plan.faults:
                    return
                await inflict(fault)

    def _announce(self, fault):
        self._inflicted[fault] += 1
        self._tell(
            f"{time.strftime('%T', time.gmtime())} {self._inflicted.total()}/{self._plan.faults} {fault}:"
            f" {self._count()} dispatches, {len(self._living)} stories going on"
        )

    async def _on_replicas(self, fault):
        self._announce(fault)
        await getattr(self.fleet, fault)()

    async def _on_servers(self, fault):
        self._announce(fault)
        began, of_nats = time.monotonic(), fault not in self.servers.REDIS_FAULTS
        if of_nats:
            self.caller.deaf_until = math.inf
        await getattr(self.servers, fault)()
        if of_nats:
            self.caller.deaf_until = time.monotonic()
        elif fault in self.servers.FAILOVERS:
            self.caller.seen.failovers.append((began, time.monotonic()))

    async def _settle(self):
        """Until each story has ended and each request is acked, or nothing moves. Returns how many aren't acked."""
        least, give_up_at, queued = math.inf, math.inf, 1
        while (queued or self._living) and time.monotonic() < give_up_at:
            await asyncio.sleep(0.1)
            with suppress(nats.errors.Error):
                consumer = await self.caller.js.consumer_info("greentic-agentic", "agentic-workers")
                queued = consumer.num_pending + consumer.num_ack_pending
            if (left := queued + len(self._living)) < least:
                least, give_up_at = left, time.monotonic() + self._plan.patience
        return queued
