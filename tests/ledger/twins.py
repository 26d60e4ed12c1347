"""Gives two ledgers the same calls, as replicas would but in any order, and holds their answers equal."""

import uuid
from dataclasses import astuple, is_dataclass, replace

from hypothesis import event
from hypothesis import strategies as st

from aw_ledger.errors import LeaseLost
from aw_ledger.limits import Lifetimes
from aw_ledger.records import (
    Aside,
    Claim,
    CommitOptions,
    Entries,
    Notice,
    ReplyRoute,
    Result,
    Run,
    StreamView,
    Ticket,
    Wait,
)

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
    """The holders go on after their leases have run out. `which` counts back from the latest ticket or holder."""

    def __init__(self, ledgers, clock):
        self.ledgers, self.clock, self.session, self.count = ledgers, clock, uuid.uuid4().hex, 0
        self.tickets, self.holders, self.controls, self.waiting_since = [], [], {}, {}

    async def both(self, method, *args, **options):
        answers = [await self.call(ledger, method, *args, **options) for ledger in self.ledgers]
        first, second = (astuple(answer) if is_dataclass(answer) else answer for answer in answers)
        assert first == second, method
        event(
            f"{method}: {first if isinstance(first, str | bool | None) else type(answers[0]).__name__}"[:30]
        )
        return answers[0]

    async def call(self, ledger, method, *args, **options):
        part, _, name = method.rpartition(".")
        try:
            return await getattr(getattr(ledger, part, ledger), name)(*args, **options)
        except LeaseLost:
            return "lost"

    def ticket(self, dispatch):
        self.count += 1
        return Ticket(self.session, dispatch, f"{self.count:05}", 1, f"t{self.count}", f"r{self.count}")

    def renew_token(self, which):
        self.tickets[which] = replace(self.tickets[which], token=self.ticket("").token)

    def control(self, kind, again):
        if not again or kind not in self.controls:
            self.controls[kind] = self.ticket(f"{kind}{self.count}")
        return self.controls[kind]

    async def hold(self, ticket, claim):
        journal = await self.both("journal", self.session, claim.run.id) if claim.run.progress else b""
        if not any(holder.token == ticket.token for holder, *_ in self.holders):
            self.holders.insert(0, [ticket, claim.run, len(journal)])

    async def tick(self, seconds):
        await self.clock.tick(seconds, *self.ledgers)

    async def publish(self, dispatch, role, route_key):
        self.tickets.insert(0, replace(self.ticket(dispatch), role=role, route_key=route_key))
        await self.begin(0, "take", 0)

    async def redeliver(self, which):
        for ticket in self.tickets[which : which + 1]:
            last = max(other.delivery for other in self.tickets if other.position == ticket.position)
            self.tickets.insert(0, replace(ticket, delivery=last + 1, token=self.ticket("").token))
            await self.begin(0, "take", 0)

    async def begin(self, which, mode, behind, recalled=False):
        for ticket in self.tickets[which : which + 1]:
            since = (
                None if recalled else self.waiting_since.get(delivery := (ticket.position, ticket.delivery))
            )
            view = StreamView(ACK_WAIT, behind)
            begun = await self.both(
                "begin", ticket, mode, view, turns=2, waiting_since=since, recalled=recalled
            )
            if isinstance(begun, Claim):
                await self.hold(ticket, begun)
            if not isinstance(begun, Wait):
                self.renew_token(which)
            elif not recalled:
                self.waiting_since[delivery] = begun.since

    async def set_aside(self, which, seconds, latest, kind):
        await self.begin(which, Aside("ack", seconds, latest, kind), 0)

    async def recall(self, which):
        await self.begin(which, "take", 0, recalled=True)

    async def next_aside(self, which, gone):
        for ticket in self.tickets[which : which + 1]:
            await self.both("next_aside", self.session, ticket.position if gone else None)

    async def flush(self, which):
        for holder in self.holders[which : which + 1]:
            ticket, run, length = holder
            if ticket.dispatch in "abc" and (run.park or run.dispatch == ticket.dispatch):
                after = Run(run.id, ticket.dispatch, ticket.position, "", run.progress + 1)
                if await self.both("flush", ticket, Entries(after, length, b"event;")) != "lost":
                    holder[1:] = after, length + 6

    async def commit(self, which, park, effects, turn, waits):
        for ticket, run, length in self.holders[which : which + 1]:
            result = Result(run.dispatch, run.position, ticket.delivery, b"done", effects or park, effects)
            closed = replace(run, park="p" * (park and not run.park), progress=run.progress + 1)
            hold = "held" if closed.park else "interrupted" if effects else "once"
            route, notice = ReplyRoute("shared", b"there"), Notice(f"{run.id} n", b"news")
            options = CommitOptions(5, hold, route, notice, b"outcome") if waits else CommitOptions()
            entries = Entries(closed, length, b"end;")
            await self.both("commit", ticket, entries, None if run.park else result, b"t" * turn, options)

    async def side_turn(self, which, ends):
        for ticket, run, _ in self.holders[which : which + 1]:
            if run.park and ticket.dispatch in "abc":
                entries = Entries(
                    Run(f"{ticket.run_id}s", ticket.dispatch, ticket.position), 0, b"side;", side=True
                )
                result = Result(ticket.dispatch, ticket.position, ticket.delivery, b"beside", True)
                if ends:
                    await self.both("commit", ticket, entries, result, b"s", CommitOptions())
                else:
                    await self.both("flush", ticket, entries)
                await self.both("journal", self.session, entries.run.id)

    async def await_end(self, which):
        for ticket in self.tickets[which : which + 1]:
            route = ReplyRoute(ticket.position, ticket.position.encode())
            await self.both("notices.await_end", self.session, ticket.dispatch, route)

    async def tell(self):
        if run := (await self.both("status", self.session)).run:
            await self.both("notices.owe_response", self.session, run.id, b"told")

    async def notices(self, other, clears):
        found = await self.both("notices.claim", self.session, f"sender{other}")
        if clears and found:
            await self.both("notices.clear", self.session, [found[0].id])

    async def renew(self, which, saw_cancel):
        for ticket, *_ in self.holders[which : which + 1]:
            await self.both("renew", ticket, saw_cancel=saw_cancel)

    async def release(self, which, keep_place):
        for ticket, *_ in self.holders[which : which + 1]:
            await self.both("release", ticket, keep_place=keep_place)

    async def leave(self, which):
        for ticket in self.tickets[which : which + 1]:
            await self.both(
                "leave", ticket, Result(ticket.dispatch, ticket.position, ticket.delivery, b"late", False)
            )
            self.renew_token(which)

    async def cancel(self, again, how):
        if how == "held":
            self.tickets.insert(0, self.ticket("c"))
        only, unqueued = (
            f"r{self.count}" if how == "only" else None,
            self.tickets[0] if how == "held" else None,
        )
        await self.both(
            "cancel", self.control("cancel", again), only=only, unqueued=unqueued, why=f"by {self.count}"
        )

    async def seize(self, patient):
        run, ticket = (await self.both("status", self.session)).run, self.ticket("seize")
        if claim := run and await self.both("seize", ticket, run.id, patient=patient):
            await self.hold(ticket, claim)

    async def erase(self, again, which):
        ticket, run = self.control(f"erase{which}", again), (await self.both("status", self.session)).run
        notice = Notice(f"{run.id} {run.progress + (which and not again)}", b"news") if run else None
        await self.both("first_copy", ticket)
        await self.both("erase", replace(ticket, token=self.ticket("").token), b"gone", notice)

    async def pass_on(self, which):
        for ticket in self.tickets[which : which + 1]:
            await self.both("pass_on", self.session, ticket.position)

    async def letter(self, which, reopens):
        for ticket in self.tickets[which : which + 1]:
            await self.both("letters.watch", self.session, ticket.dispatch)
            if reopens:
                await self.both("letters.reopen", self.session, ticket.dispatch, ticket.position)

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
            await self.both("letters.ended_at", self.session, dispatch)
        for run_id in {run.id for _, run, _ in self.holders}:
            await self.both("journal", self.session, run_id)
