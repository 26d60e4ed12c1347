"""Publishes turns with write tools, and duplicates of them, while faults befall the fleet."""

import asyncio
import json
import random
import time
from collections import Counter, defaultdict
from contextlib import suppress

import nats

from tests.chaos.checker import check
from tests.chaos.fleet import FAULTS, Fleet
from tests.harness.waiting import until

PATIENCE = 60


class Caller:
    def __init__(self, rng):
        self.rng = rng
        self.sessions, self.answers, self.copies = {}, defaultdict(list), 0

    async def open(self, url):
        async def ignore(_):
            pass

        self.nc = await nats.connect(
            url, max_reconnect_attempts=-1, reconnect_time_wait=0.05, error_cb=ignore
        )
        self.js = self.nc.jetstream(timeout=1)
        await self.nc.subscribe("greentic.agentic.response.v1", cb=self._hear)
        self._read = 0

    async def _hear(self, message):
        self.answers[message.headers["Greentic-Dispatch-Id"]].append(json.loads(message.data))

    async def read_results(self):
        """A response that is sent while this caller reconnects is missed, but the results stream has it."""
        with suppress(nats.errors.Error):
            last = (await self.js.stream_info("outcomes")).state.last_seq
            while self._read < last:
                numbers = range(self._read + 1, min(last, self._read + 100) + 1)
                for message in await asyncio.gather(*(self.js.get_msg("outcomes", n) for n in numbers)):
                    await self._hear(message)
                self._read = numbers[-1]

    async def publish(self, dispatch, session, body):
        """Until the stream says that it has it. A publish whose receipt is lost makes one more duplicate."""
        headers = {"Greentic-Correlation-Id": session, "Greentic-Dispatch-Id": dispatch}
        for _ in range(PATIENCE * 10):
            with suppress(nats.errors.Error):
                return await self.js.publish(
                    "greentic.agentic.request.v1", json.dumps(body).encode(), headers=headers
                )
            await asyncio.sleep(0.1)
        raise TimeoutError("NATS never came back")

    async def converse(self, session, dispatches):
        """Several turns of one session at once, so that they have to queue."""
        for dispatch in dispatches:
            copies = 1 + (self.rng.random() < 0.2)
            self.copies += copies - 1
            for _ in range(copies):
                await self.publish(dispatch, session, {"target": "teller", "input": {"user_text": dispatch}})

    async def settle(self):
        """Wait until the consumer has nothing to deliver and awaits no ack, or has stalled. Returns what is left."""
        left, give_up_at = None, time.monotonic() + PATIENCE
        while left != 0 and time.monotonic() < give_up_at:
            await asyncio.sleep(0.1)
            with suppress(nats.errors.Error):
                consumer = await self.js.consumer_info("greentic-agentic", "agentic-workers")
                was, left = left, consumer.num_pending + consumer.num_ack_pending
                give_up_at = time.monotonic() + PATIENCE if was and left < was else give_up_at
        await self.read_results()
        return left

    async def reconcile(self):
        """Tell each parked run that its write happened. Returns how many there were, and how many then ended."""
        parks = {
            body["output"]["parked"]["id"]: body["output"]["parked"]["session_id"]
            for bodies in self.answers.values()
            for body in bodies
            if "parked" in (body["output"] or ())
        }
        for park, session in parks.items():
            given = {"park_id": park, "resolve": {"result": None}}
            await self.publish(park, session, {"target": "teller", "operation": "aw.resume", "input": given})
        await self.settle()
        return len(parks), sum(any(body["ok"] for body in self.answers[park]) for park in parks)


async def storm(
    folder, *, dispatches, faults, seed, kinds=FAULTS, sabotage=None, slots=256, tell=lambda _: None
):
    rng = random.Random(seed)
    caller, inflicted, began = Caller(random.Random(seed)), Counter(), time.monotonic()

    async def send(count):
        conversations = []
        while count:
            size = min(count, rng.randint(1, 4))
            session, first = f"s{len(caller.sessions)}", len(caller.sessions)
            caller.sessions |= dict.fromkeys(ids := [f"d{first + n}" for n in range(size)], session)
            conversations.append(asyncio.create_task(caller.converse(session, ids)))
            count -= size
            await asyncio.sleep(0.004 * size)
        await asyncio.gather(*conversations)

    async with Fleet(folder, random.Random(seed), sabotage, slots) as fleet:
        await fleet.open()
        await caller.open(fleet.nats.url)
        fleet.push_async_callback(caller.nc.close)
        schedule = [kind for _ in range(faults) for kind in rng.sample(kinds, len(kinds))][:faults]
        for number, fault in enumerate(schedule, 1):
            # Each fault strikes halfway through its share of the load.
            share = dispatches * number // faults - len(caller.sessions)
            await send(share // 2)
            await asyncio.gather(fleet.inflict(fault), send(share - share // 2))
            inflicted[fault] += 1
            await until(lambda: caller.nc.is_connected)
            await caller.read_results()
            tell(f"{number}/{faults} faults, {len(caller.sessions)} sent, {len(caller.answers)} answered")
        await caller.settle()
        answered = dict(caller.answers)
        parked, resumed = await caller.reconcile()
        effects = [json.loads(line) for line in (folder / "effects").read_text().splitlines()]
        violations = check(caller.sessions, answered, effects, await caller.settle())
        # A server that was killed may keep messages that it has had acks for, and will never deliver.
        kept = {"left in the stream": (await caller.js.stream_info("greentic-agentic")).state.messages}
        violations |= {} if "kill_nats" in kinds else kept
        violations["parked runs that couldn't be resumed"] = parked - resumed
        violations["unexpected errors"] = sum(
            len(replica.logged("unexpected error")) for replica in fleet.started
        )
    figures = {
        "dispatches": len(caller.sessions),
        "duplicates sent": caller.copies,
        "writes": len(effects),
        "runs parked for reconciliation": parked,
        **{f"fault: {fault}": inflicted[fault] for fault in kinds},
        "seconds": round(time.monotonic() - began),
    }
    return figures | kept, violations
