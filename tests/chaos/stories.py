"""What people do. Each story is the whole life of one session."""

import asyncio
import time

from tests.chaos.seen import output_of, write_of

TELLERS = ("teller", "teller", "manager", "wavering")
"""Each makes two writes."""
LONG_AFTER = 100
"""Seconds from a story's last answer. By then, whatever was going to be redelivered has been."""


class Conversation:
    def __init__(self, caller, session, rng):
        self.caller, self.session, self.rng = caller, session, rng
        self.codes = caller.seen.codes[session] = {"ok", "needs_reconciliation"}
        self._sent, self._born = [], time.monotonic()

    async def live(self, story):
        self.caller.seen.unfinished.add(self.session)
        await story(self)
        while self._sent:
            await self.answer(self._sent.pop())
        began = time.monotonic()
        while not (await self._state() == "idle" and (await self.ask("greeter"))["ok"]):
            await asyncio.sleep(0.5)
            lost = time.monotonic() > began + LONG_AFTER and await self._may_have_lost_its_end()
            if lost and not (await self.ask("greeter"))["ok"]:
                return
        self.caller.seen.unfinished.remove(self.session)

    async def send(self, what, **facts):
        """One in five goes twice."""
        self._sent.append(
            request := await self.caller.send(self.session, what, copies=1 + self.chance(0.2), **facts)
        )
        return request

    async def answer(self, request):
        return await self.caller.answer(request)

    async def ask(self, what, **facts):
        return await self.answer(await self.caller.send(self.session, what, **facts))

    async def park_of(self, request):
        """Its run's first, as an approver who follows the results stream finds it. None if it ended instead."""
        await self.caller.news(request, lambda: request.outcomes or request.answers)
        return output_of(request.outcomes[0]).get("parked") if request.outcomes else None

    async def decide(self, park, by):
        decision = {"park_id": park["id"], "by": by, "approve": self.chance(0.85)}
        if decision["approve"] and self.chance(0.5):
            decision["edit"] = {park["calls"][0]["call_id"]: {"amount": self.rng.randrange(100)}}
        await self.send("aw.resume", input=decision)

    async def reconcile(self, output, nobody_stalled):
        """As the runbook has it: make sure that the call can't still arrive, and look whether it happened."""
        await nobody_stalled()
        self.caller.read_effects()
        write = write_of(output["parked"]["call"])
        happened = write in self.caller.writes[output["run_id"]]
        if not (happened and write == "export"):  # Its webhook settles that.
            resolve = {"result": None} if happened else {"retry": True}
            await self.answer(
                await self.send("aw.resume", input={"park_id": output["parked"]["id"], "resolve": resolve})
            )

    async def pause(self, most):
        await asyncio.sleep(self.rng.uniform(0, most))

    def chance(self, share):
        return self.rng.random() < share

    async def _state(self):
        return output_of(await self.ask("aw.status")).get("state")

    async def _may_have_lost_its_end(self):
        """A failover may drop the end of a turn with no effects. The next request closes that, with no park."""
        failed_over = any(ended > self._born for _, ended in self.caller.seen.failovers)
        return failed_over and await self._state() == "running"


async def queue(talk, agents=("teller",)):
    """Several turns at once, so that they have to queue."""
    for _ in range(talk.rng.randint(1, 4)):
        await talk.send(talk.rng.choice(agents))


async def team(talk):
    await queue(talk, TELLERS)


async def deadline(talk):
    talk.codes.add("timeout")
    for _ in range(talk.rng.randint(1, 2)):
        await talk.send(talk.rng.choice(TELLERS), deadline_ms=talk.rng.randint(20, 600))


async def cancel(talk):
    talk.codes |= {"cancelled", "invalid_resume"}
    await talk.send(talk.rng.choice(TELLERS))
    await talk.pause(0.25)
    await talk.send("aw.cancel")


async def interrupt(talk):
    talk.codes.add("cancelled")
    await talk.send(talk.rng.choice(TELLERS))
    await talk.pause(0.2)
    await talk.send("teller", headers={"Aw-On-Busy": "interrupt"})


async def forget(talk):
    talk.codes |= {"cancelled", "invalid_resume", "not_found"}
    user = {"user_id": talk.session.id}
    earlier = [await talk.send("keeper", input=user) for _ in range(talk.rng.randint(1, 2))]
    await talk.pause(0.5)
    await _forget(talk, earlier, user)
    await talk.ask("recaller", input=user)


async def _forget(talk, earlier, user):
    """Then look for what it should have erased."""
    await talk.answer(await talk.send("aw.forget", input=user))
    await talk.ask("aw.history")
    for request in earlier:
        if run_id := output_of(answer := await talk.answer(request)).get("run_id"):
            await talk.ask("aw.result", input={"run_id": run_id})
        if answer["ok"]:
            await talk.ask(request.what, like=request)


async def approval(talk):
    talk.codes.add("invalid_resume")
    request = await talk.send(talk.rng.choice(("clerk", "supervisor")), waits=True)
    if park := await talk.park_of(request):
        if talk.chance(0.4):
            await talk.send("greeter")  # A side turn
        await talk.pause(0.2)
        await talk.decide(park, "Ann")
        if talk.chance(0.3):
            await talk.decide(park, "Bob")


async def withdrawal(talk):
    """An approval races with a cancel, a forget or the request's deadline."""
    talk.codes |= {"cancelled", "invalid_resume", "not_found", "timeout"}
    how = talk.rng.choice(("cancel", "forget", "deadline"))
    request = await talk.send("clerk", waits=True, deadline_ms=1500 if how == "deadline" else None)
    if park := await talk.park_of(request):
        await talk.pause(1.5 if how == "deadline" else 0)
        if talk.chance(0.6):
            await talk.decide(park, "Ann")
        await talk.pause(0.1)
        if how == "cancel":
            await talk.send("aw.cancel")
        elif how == "forget":
            await _forget(talk, [request], {})


async def expiry(talk):
    talk.codes |= {"park_expired", "invalid_resume"}
    request = await talk.send("hasty", waits=True, timer=(ignored := talk.chance(0.5)))
    if (park := await talk.park_of(request)) and not ignored:
        await talk.pause(1.3)
        await talk.decide(park, "Ann")


async def webhook(talk):
    talk.codes |= {"invalid_resume", "waiting"}
    request = await talk.send("exporter", waits=True)
    writes = talk.caller.writes[request.id]
    await talk.caller.news(request, lambda: "export" in writes or request.answers)
    if "export" in writes:
        await talk.pause(0.1)  # It may come before the tool has returned.
        await talk.send("aw.complete", input={"token": writes["export"]["token"], "result": "sent"})


async def sleep(talk):
    await talk.send("sleeper", waits=True, timer=True)


STORIES = {
    story.__name__: story
    for story in (
        queue,
        team,
        deadline,
        cancel,
        interrupt,
        forget,
        approval,
        withdrawal,
        expiry,
        webhook,
        sleep,
    )
}
