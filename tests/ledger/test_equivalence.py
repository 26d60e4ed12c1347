"""The ledger in memory and the one in Redis are given the same operations, and must give the same answers."""

import asyncio
import uuid
from copy import deepcopy
from dataclasses import astuple, replace

import pytest
from hypothesis import HealthCheck, event, given, settings
from hypothesis import strategies as st
from redis.asyncio import Redis

from aw_ledger import redis_ledger, scripts
from aw_ledger.errors import LeaseLost
from aw_ledger.memory_ledger import MemoryLedger
from aw_ledger.records import (
    Aside,
    Claim,
    Entries,
    Lifetimes,
    Notice,
    Result,
    Route,
    Run,
    Sequel,
    Ticket,
    Wait,
)
from aw_ledger.transport.access import RedisAccess

LIFETIMES, ACK_WAIT = Lifetimes(lease=10), 10
recent, flag = st.sampled_from([0, 0, 0, 1, 1, 2, 3]), st.booleans()
STEPS = {
    "publish": (
        st.sampled_from("abc"),
        st.sampled_from(["", "interrupts", "resumes"]),
        st.sampled_from(["", "", "shared"]),
    ),
    "redeliver": (recent,),
    "begin": (
        recent,
        st.sampled_from(["take", "take", "queue", "own_run_only"]),
        st.sampled_from([0, 0, 30]),
    ),
    "set_aside": (
        recent,
        st.sampled_from([5, 30]),
        st.sampled_from([8, 100]),
        st.sampled_from(["turn", "resume"]),
    ),
    "recall": (recent,),
    "next_aside": (recent, flag),
    "flush": (recent,),
    "commit": (recent, flag, flag, st.sampled_from([0, 1, 1, 40_000]), flag),
    "side_turn": (recent, flag),
    "await_end": (recent,),
    "tell": (),
    "notices": (flag, flag),
    "renew": (recent, flag),
    "release": (recent, flag),
    "leave": (recent,),
    "cancel": (flag, st.sampled_from([None, "held", "only"])),
    "seize": (flag,),
    "erase": (flag, flag),
    "pass_on": (recent,),
    "letter": (recent, flag),
    "tick": (st.sampled_from([1, 6, 11, 21]),),
}
steps = st.sampled_from([*STEPS, "publish", "begin", "flush", "commit", "tick", "set_aside"]).flatmap(
    lambda name: st.tuples(st.just(name), *STEPS[name])
)


class Twins:
    """Uses the ledgers as replicas do, but in any order, and with holders that go on after their leases."""

    def __init__(self, in_redis, redis):
        self.session, self.now, self.count = uuid.uuid4().hex, 1_800_000_000 * 10**6, 0
        self.ledgers, self.redis = (MemoryLedger(LIFETIMES, lambda: self.now), in_redis), redis
        self.tickets, self.holders, self.controls = [], [], {}

    async def both(self, method, *args):
        answers = []
        for ledger in self.ledgers:
            given = deepcopy(args)
            try:
                answers.append((await getattr(ledger, method)(*given), given))
            except LeaseLost:
                answers.append(("lost", given))
        assert answers[0] == answers[1], method
        answer, given = answers[0]
        if isinstance(answer, Wait):
            assert astuple(answer) == astuple(answers[1][0])
        if method == "begin":
            args[0].since, args[0].recalled = given[0].since, False
        if isinstance(args[0], Ticket):
            event(f"{method}: {answer if isinstance(answer, str | bool | None) else type(answer).__name__}")
        return answer

    def ticket(self, dispatch):
        self.count += 1
        return Ticket(self.session, dispatch, f"{self.count:05}", 1, f"t{self.count}", f"r{self.count}")

    def control(self, kind, again):
        if not again or kind not in self.controls:
            self.controls[kind] = self.ticket(f"{kind}{self.count}")
        return self.controls[kind]

    async def hold(self, ticket, claim):
        journal = await self.both("journal", self.session, claim.run.id) if claim.run.progress else b""
        if not any(holder.token == ticket.token for holder, *_ in self.holders):
            self.holders.insert(0, [replace(ticket), claim.run, len(journal)])

    async def tick(self, seconds):
        self.now += int(seconds * 10**6)
        await self.redis.hset("clock", mapping=dict(zip("su", divmod(self.now, 10**6), strict=True)))

    async def publish(self, dispatch, role, route_key):
        self.tickets.insert(0, replace(self.ticket(dispatch), role=role, route_key=route_key))
        await self.begin(0, "take", 0)

    async def redeliver(self, which):
        for ticket in self.tickets[which : which + 1]:
            last = max(other.delivery for other in self.tickets if other.position == ticket.position)
            self.tickets.insert(0, replace(ticket, delivery=last + 1, token=self.ticket("").token, since=0))
            await self.begin(0, "take", 0)

    async def begin(self, which, mode, behind):
        for ticket in self.tickets[which : which + 1]:
            begun = await self.both("begin", ticket, mode, 2, ACK_WAIT, behind)
            if isinstance(begun, Claim):
                await self.hold(ticket, begun)
            if not isinstance(begun, Wait):
                ticket.token = self.ticket("").token

    async def set_aside(self, which, seconds, latest, kind):
        await self.begin(which, Aside("ack", seconds, latest, kind), 0)

    async def recall(self, which):
        for ticket in self.tickets[which : which + 1]:
            ticket.recalled, ticket.since = True, 0
            await self.begin(which, "take", 0)

    async def next_aside(self, which, gone):
        for ticket in self.tickets[which : which + 1]:
            await self.both("next_aside", self.session, ticket.position * gone)

    async def flush(self, which):
        for holder in self.holders[which : which + 1]:
            ticket, run, length = holder
            if ticket.dispatch in "abc" and (run.park or run.dispatch == ticket.dispatch):
                after = replace(
                    run,
                    dispatch=ticket.dispatch,
                    position=ticket.position,
                    park="",
                    progress=run.progress + 1,
                )
                if await self.both("flush", ticket, Entries(after, length, b"event;")) != "lost":
                    holder[1:] = after, length + 6

    async def commit(self, which, park, effects, turn, waits):
        for ticket, run, length in self.holders[which : which + 1]:
            final = effects or park
            result = (
                None
                if run.park
                else Result(run.dispatch, run.position, ticket.delivery, b"done", final, effects)
            )
            closed = replace(run, park="p" * bool(park and result), progress=run.progress + 1)
            hold = "held" if closed.park else "interrupted" if effects else "once"
            sequel = (
                Sequel(5, hold, Route("shared", b"there"), Notice(f"{run.id} n", b"news", b"outcome"))
                if waits
                else None
            )
            await self.both("commit", ticket, Entries(closed, length, b"end;"), result, b"t" * turn, sequel)

    async def side_turn(self, which, ends):
        for ticket, run, _ in self.holders[which : which + 1]:
            if run.park and ticket.dispatch in "abc":
                entries = Entries(
                    Run(f"{ticket.run_id}s", ticket.dispatch, ticket.position), 0, b"side;", side=True
                )
                result = Result(ticket.dispatch, ticket.position, ticket.delivery, b"beside", True)
                await (
                    self.both("commit", ticket, entries, result, b"s")
                    if ends
                    else self.both("flush", ticket, entries)
                )
                await self.both("journal", self.session, entries.run.id)

    async def await_end(self, which):
        for ticket in self.tickets[which : which + 1]:
            await self.both("await_end", ticket, Route(ticket.position, ticket.position.encode()))

    async def tell(self):
        if run := (await self.both("status", self.session)).run:
            await self.both("tell", self.session, run.id, b"told")

    async def notices(self, other, clears):
        found = await self.both("notices", self.session, f"sender{other}")
        if clears and found:
            await self.both("clear_notices", self.session, [found[0].id])

    async def renew(self, which, heeded):
        for ticket, *_ in self.holders[which : which + 1]:
            await self.both("renew", ticket, heeded)

    async def release(self, which, keep_place):
        for ticket, *_ in self.holders[which : which + 1]:
            await self.both("release", ticket, keep_place)

    async def leave(self, which):
        for ticket in self.tickets[which : which + 1]:
            await self.both(
                "leave", ticket, Result(ticket.dispatch, ticket.position, ticket.delivery, b"late", False)
            )
            ticket.token = self.ticket("").token

    async def cancel(self, again, how):
        if how == "held":
            self.tickets.insert(0, self.ticket("c"))
        only, held = f"r{self.count}" * (how == "only"), self.tickets[0] if how == "held" else None
        await self.both("cancel", self.control("cancel", again), only, held, f"by {self.count}")

    async def seize(self, patient):
        run, ticket = (await self.both("status", self.session)).run, self.ticket("seize")
        if claim := run and await self.both("seize", ticket, run.id, patient):
            await self.hold(ticket, claim)

    async def erase(self, again, which):
        ticket, run = self.control(f"erase{which}", again), (await self.both("status", self.session)).run
        notice = Notice(f"{run.id} {run.progress + (which and not again)}", b"news") if run else None
        await self.both("first_copy", ticket)
        await self.both("erase", replace(ticket, token=self.ticket("").token), b"gone", notice)

    async def pass_on(self, which):
        for ticket in self.tickets[which : which + 1]:
            await self.both("pass_on", ticket)

    async def letter(self, which, reopens):
        for ticket in self.tickets[which : which + 1]:
            await self.both("watch", self.session, ticket.dispatch)
            if reopens:
                await self.both("reopen", self.session, ticket.dispatch, ticket.position)

    async def play(self, steps):
        for name, *args in steps:
            await self.tick(0.001)
            await getattr(self, name)(*args)
            await self.both("status", self.session)
        await self.both("history", self.session, 100)
        await self.both("history_page", self.session, 3, 1)
        await self.notices(False, False)
        for dispatch in "abc":
            await self.both("result", self.session, dispatch)
            await self.both("ended_at", self.session, dispatch)
        for run_id in {run.id for _, run, _ in self.holders}:
            await self.both("journal", self.session, run_id)


@pytest.fixture
def play(redis_url, monkeypatch):
    """Redis's scripts read the time from a key, so that the test can turn it."""
    source, clock = scripts._source, "redis.call('TIME')"
    assert clock in source("begin")
    monkeypatch.setattr(
        scripts,
        "_source",
        lambda name: source(name).replace(clock, "redis.call('HMGET', 'clock', 's', 'u')"),
    )
    with asyncio.Runner() as runner:
        ledger, redis = (
            redis_ledger.RedisLedger(RedisAccess(redis_url), LIFETIMES, "twins"),
            Redis.from_url(redis_url),
        )
        yield lambda steps: runner.run(Twins(ledger, redis).play(steps))
        runner.run(ledger.aclose())
        runner.run(redis.aclose())


@settings(max_examples=300, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(steps, min_size=15, max_size=50))
def test_both_ledgers_give_the_same_answers(play, steps):
    play(steps)
