"""Lives stories at a steady rate, while faults befall the replicas and, at the same time, the servers."""

import asyncio
import itertools
import math
import random
import sys
import time
from collections import Counter
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import nats

from aw_mock import FakeProvider, ScriptedModel
from tests.chaos.account import account_of
from tests.chaos.caller import Caller
from tests.chaos.checker import check, records_of
from tests.chaos.consoles import Consoles
from tests.chaos.fleet import TENANTS, Fleet
from tests.chaos.sabotage import SABOTAGED_SETTINGS, SABOTAGES
from tests.chaos.seen import Session, doubt_in
from tests.chaos.servers import LEASE, Replicated, Single
from tests.chaos.stores import check_record, with_forgotten_text, with_lost_notifications
from tests.chaos.stories import OF_EARLIER_RELEASES, STORIES, Conversation
from tests.chaos.tools import SECRET
from tests.harness.replica import Replica
from tests.harness.support import Receiver
from tests.harness.waiting import until

MOST_AT_ONCE = 150
"""Stories. Past that, new ones wait, as callers would."""
RECORD_SECONDS = 40
"""For the record and the notifications to catch up at the end. A write that got no answer takes 30 s to fail."""
DATABASE_FAULTS = ("database_away", "database_slow", "database_read_only", "database_answers_lost")
PROVIDER_FAULTS = ("provider_outage", "rate_limit")


class Payer(ScriptedModel):
    """The provider's model. It makes two writes, and then quotes the secrets that it was shown."""

    def __init__(self):
        super().__init__(
            [*({"tool_calls": [{"name": "pay", "args": {"step": step}}]} for step in (1, 2)), "Done."]
        )

    async def complete(self, request, on_text):
        answer, asked = (
            await super().complete(request, on_text),
            " ".join(m.content for m in request.messages),
        )
        answer.text = answer.text and " ".join([answer.text, *dict.fromkeys(SECRET.findall(asked))])
        return answer


class SlowWriter(FakeProvider):
    """So that a fault, or a listener's dropped link, can come in the middle of a streamed answer."""

    async def _write(self, response, data):
        await asyncio.sleep(0.02)
        await response.write(data)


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
    audit: bool = True
    fair: bool = True
    proceed: bool = False
    """The replicas go on without Redis while it is away."""
    database: bool = False
    """The replicas keep a record: in PostgreSQL, or in the simulator in SQLite."""
    notify: bool = False
    """The replicas send notifications to a webhook, which fails whenever the provider does."""
    skew: float = 0
    """The most by which two clocks differ, in seconds. Only the simulator can set this."""
    stories: tuple[str, ...] = ()
    kinds: tuple[str, ...] = ()
    """Of fault. None of either means all."""
    steady_nats: bool = False
    """No NATS server fails, so callers miss no response, and may make up for none."""
    upgrade_from: str | None = None
    """A commit, which the replicas run for the first fifth of the load. Only the harness can set this."""
    sabotage: str | None = None
    patience: float = 600
    """How long it waits with nothing new. A request that is set aside, and whose hint is lost, may take so long."""

    def __post_init__(self):
        if unknown := {*self.stories} - {*STORIES} | {self.sabotage} - {*SABOTAGES, None}:
            raise ValueError(f"there is no such story or sabotage: {', '.join(unknown)}")


class Storm:
    def __init__(self, folder, plan, tell=lambda _: None):
        self._folder, self._plan, self._tell = folder, plan, tell
        self._rng, self._inflicted = random.Random(plan.seed), Counter()
        self._talks, self._living, self._doubts = {}, {}, set()
        self._dispatches = self._counted = 0
        self._faults = []
        """When each began or healed, and words for that."""
        (folder / "effects").touch()
        self.caller = Caller(folder / "effects")
        self.caller.on_body, self.caller.seen.skew = self._look_for_doubt, plan.skew
        self.provider, self.receiver, self.database = SlowWriter(Payer()), Receiver(), None

    def new_servers(self, rng):
        return (Replicated if self._plan.replicated else Single)(self._folder, rng)

    async def start_database(self, stack):
        from tests.chaos.database import Database

        return await (await stack.enter_async_context(Database())).open()

    async def start_provider(self, stack):
        stack.enter_context(self.provider)

    def start_replica(self, name, place, env):
        sabotage = self._plan.sabotage
        command = sabotage and [sys.executable, Path(__file__).with_name("sabotage.py"), sabotage]
        return Replica(
            env | {"OPENAI_BASE_URL": f"{self.provider.url}/v1"}, self._folder / f"{name}.log", command
        )

    def unexpected_errors(self):
        return [line for replica in self.fleet.started for line in replica.logged("unexpected error")]

    async def run(self):
        """Its figures, and for each check what failed it."""
        began, trouble = time.monotonic(), ()
        async with AsyncExitStack() as stack:
            await self._open(stack)
            async with asyncio.TaskGroup() as self._tasks:
                followers = (
                    self.caller.follow_outcomes,
                    self.caller.follow_letters,
                    self.caller.follow_effects,
                )
                following = [self._tasks.create_task(follow()) for follow in followers]
                try:
                    await self._rage()
                except* AssertionError as stopped:
                    self._tell(f"It stops early: {(trouble := stopped.exceptions)[0]}")
                queued = await self._settle()
                await asyncio.sleep(RECORD_SECONDS if self.database or self._plan.notify else 0)
                self.caller.on_body = lambda *_: None
                while left := [task for task in (*following, *self._living) if task.cancel()]:
                    await asyncio.wait(left, timeout=0.1)  # nats-py can swallow a cancellation.
            self.caller.read_effects()
            records = records_of(seen := self.caller.seen)
            failed = check(records) | (check_record(self.database.rows, records) if self.database else {})
            results = await self.caller.kept_results()
            failed["forgotten text in the results stream"] = with_forgotten_text(results, records)
            if self._plan.notify:
                failed["notifications that were lost"] = with_lost_notifications(self.receiver.taken, records)
        accounts = self._account_for(failed, records)
        failed["faults that never healed"] = [*trouble]
        failed["left in the queue"] = [*range(queued)]
        failed["unexpected errors"] = self.unexpected_errors()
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
                    group.create_task(self._trouble_replicas()),
                    group.create_task(self._inflict_all(self._on_servers, at_servers, 2)),
                    group.create_task(self._inflict_all(self._on_provider, PROVIDER_FAULTS, 15)),
                    group.create_task(
                        self._inflict_all(self._on_database, DATABASE_FAULTS if self.database else (), 4)
                    ),
                ]
            )
            await until(lambda: self._count() >= self._plan.dispatches, math.inf)
            load.cancel()

    async def _trouble_replicas(self):
        if self._plan.upgrade_from:
            await self._inflict_all(
                self._on_replicas, Fleet.FAULTS, 0.5, lambda: self._count() > self._plan.dispatches / 5
            )
            self._note("the upgrade begins")
            await self.fleet.upgrade()
            self._note("the upgrade is over")
            self.caller.seen.upgraded_at = time.monotonic()
        await self._inflict_all(self._on_replicas, Fleet.FAULTS, 0.5)

    def _account_for(self, failed, records):
        if not any(failed.values()):
            return []
        logs = {replica.name: replica.lines() for replica in self.fleet.started}
        return [
            f"{name}: {account_of(s, records[s], logs, self._faults)}"
            for name, found in failed.items()
            for s in found[:3]
        ]

    async def _open(self, stack):
        plan, seeded = self._plan, lambda name: random.Random(f"{self._plan.seed} {name}")
        await self.start_provider(stack)
        if plan.database:
            self.database, self.caller.seen.has_database = await self.start_database(stack), True
        self.servers = await stack.enter_async_context(self.new_servers(seeded("servers")))
        await self.servers.open()
        env = {
            "AW_SERVE_CONCURRENCY": str(plan.slots),
            "AW_SERVE_AUDIT_STREAM": "audit" if plan.audit else "",
            "AW_SERVE_FAIR": "on" if plan.fair else "off",
            "AW_SERVE_ON_LEDGER_ERROR": "proceed" if plan.proceed else "wait",
            "AW_SERVE_DATABASE_URL": self.database.url if self.database else "",
            **SABOTAGED_SETTINGS.get(plan.sabotage, {}),
        }
        if plan.notify:
            await stack.enter_async_context(self.receiver)
            (path := self._folder / "notify.yaml").write_text(f"- url: {self.receiver.url}/plain")
            env["AW_SERVE_NOTIFY"] = str(path)
        self.fleet = await stack.enter_async_context(
            Fleet(self._folder, seeded("fleet"), self.servers, env, self.start_replica)
        )
        self.caller.seen.upgraded_at = math.inf if plan.upgrade_from else 0
        await self.fleet.open(plan.replicas, plan.upgrade_from)
        self.consoles = await stack.enter_async_context(Consoles())
        if "stream" in (plan.stories or STORIES):
            await self.consoles.open(self.servers, self.database and self.database.url)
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
            story = rng.choice(OF_EARLIER_RELEASES if self.caller.seen.upgraded_at == math.inf else names)
            self._talks[session] = talk = Conversation(self.caller, self.consoles, session, rng)
            self._begin(talk.live(STORIES[story]), story)
            if story in ("team", "dead_letter") and rng.random() < 0.3:
                rng.choice((self.provider.cut, lambda: self.provider.fail(503)))()
            await asyncio.sleep(rng.expovariate(self._plan.rate))
            await until(lambda: len(self._living) < MOST_AT_ONCE, self._plan.patience)

    def _begin(self, work, story):
        self._living[task := self._tasks.create_task(work)] = story
        task.add_done_callback(self._living.pop)

    def _look_for_doubt(self, request, body):
        if (output := doubt_in(body)) and output["parked"]["id"] not in self._doubts:
            self._doubts.add(output["parked"]["id"])
            self._begin(self._talks[request.session].reconcile(output, self.fleet.nobody_stalled), "queue")

    async def _inflict_all(self, inflict, kinds, pause, is_over=lambda: False):
        """Each kind in turn, in ever new orders. The faults are spread over the load."""
        plan, rng = self._plan, random.Random(f"{self._plan.seed} {kinds}")
        kinds = [kind for kind in kinds if kind in (plan.kinds or kinds)]
        while kinds:
            for fault in rng.sample(kinds, len(kinds)):
                due = time.monotonic() + pause * rng.uniform(0.5, 1.5)
                while (done := self._inflicted.total()) < plan.faults and (
                    time.monotonic() < due or self._count() < 0.8 * plan.dispatches * done / plan.faults
                ):
                    await asyncio.sleep(0.05)
                if done >= plan.faults or is_over():
                    return
                self._inflicted[fault] += 1
                self._note(
                    f"{fault}, {done + 1}/{plan.faults}: {self._count()} dispatches, {len(self._living)} stories"
                )
                await inflict(fault, rng)
                self._faults.append((time.monotonic(), f"{fault} has healed"))

    def _note(self, words):
        self._faults.append((time.monotonic(), words))
        self._tell(f"{time.strftime('%T', time.gmtime(time.time()))} {words}")

    async def _on_provider(self, fault, rng):
        if fault == "provider_outage":
            with self.provider.outage(status := rng.choice((500, 503, 529))):
                self.receiver.status = status
                await asyncio.sleep(rng.uniform(0.5, 8))
                self.receiver.status = 204
        for _ in range(rng.randint(5, 40) if fault == "rate_limit" else 0):
            self.provider.fail(429, retry_after=rng.choice((None, 0.2, 1)))
            await asyncio.sleep(0.1)

    async def _on_replicas(self, fault, _):
        with self._ledger_away(fault in Fleet.REDIS_FAULTS):
            await getattr(self.fleet, fault)()

    async def _on_database(self, fault, rng):
        with self._ledger_away(True):
            await self.database.suffer(fault, rng)

    async def _on_servers(self, fault, _):
        began, of_nats = time.monotonic(), fault not in self.servers.REDIS_FAULTS
        if of_nats:
            self.caller.deaf_until = math.inf
        with self._ledger_away(not of_nats):
            await getattr(self.servers, fault)()
        if of_nats:
            self.caller.deaf_until = time.monotonic()
        elif fault in self.servers.FAILOVERS:
            self.caller.seen.failovers.append((began, time.monotonic()))

    @contextmanager
    def _ledger_away(self, away):
        """Under `proceed`, note when some replica may do without the ledger. It takes a while to notice the end."""
        period = [time.monotonic(), math.inf]
        if away and self._plan.proceed:
            self.caller.seen.unrecorded.append(period)
        yield
        period[1] = time.monotonic() + 4 * LEASE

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
