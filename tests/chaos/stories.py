"""What people do. Each story is the whole life of one session."""

import asyncio
import random
import time

from tests.chaos.seen import code_of, is_complete, is_end, output_of, write_of

TELLERS = ("teller", "teller", "manager", "wavering")
"""Each makes two writes."""
LONG_AFTER = 100
"""Seconds from a story's last answer. By then, whatever was going to be redelivered has been."""


class Conversation:
    def __init__(self, caller, consoles, session, rng):
        self.caller, self.consoles, self.session, self.rng = caller, consoles, session, rng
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
            if (
                self.caller.seen.unrecorded
                and time.monotonic() > began + 10
                and await self._state() == "parked"
            ):
                # One copy of a request failed without the ledger, and its story ended. Another copy has parked.
                # Or a resume is being refused again and again, and the cancel may overtake it.
                self.codes |= {"cancelled", "invalid_resume"}
                await self.insist("aw.cancel", {})
            lost = time.monotonic() > began + LONG_AFTER and await self._may_have_lost_its_end()
            if lost and code_of(await self.ask("greeter")) not in ("ok", "needs_reconciliation"):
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

    async def insist(self, operation, given, after=0):
        """Under `proceed`, an operation is refused while Redis is away, and its sender has to try again."""
        await asyncio.sleep(after)
        request = await self.send(operation, input=given)
        while code_of(await self.answer(request)) == "invoke_failed" and self.caller.seen.unrecorded:
            await asyncio.sleep(0.5)
            request = await self.send(operation, input=given, like=request)
        return await self.answer(request)

    async def ask(self, what, **facts):
        return await self.answer(await self.caller.send(self.session, what, **facts))

    async def park_of(self, request):
        """Its run's first, as an approver who follows the results stream finds it. None if it ended instead."""
        await self.caller.news(request, lambda: request.outcomes or request.answers)
        return output_of(request.outcomes[0]).get("parked") if request.outcomes else None

    async def see_through(self, request):
        """If the pack has changed, the run may park again, or its approval be refused. Then someone else decides."""
        while not await self.caller.news(request, lambda: request.answers, 2):
            status = output_of(await self.ask("aw.status"))
            if status.get("state") == "idle":
                return
            if "calls" in (status.get("parked") or ()) and all(
                sent.answers or sent is request for sent in self._sent
            ):
                await self.decide(status["parked"], "Cy", 0.6)

    async def decide(self, park, by, approves=0.85):
        decision = {"park_id": park["id"], "by": by, "approve": self.chance(approves)}
        if decision["approve"] and self.chance(0.5):
            decision["edit"] = {park["calls"][0]["call_id"]: {"amount": self.rng.randrange(100)}}
        await self.send("aw.resume", input=decision)

    async def reconcile(self, output, nobody_stalled):
        """As the runbook has it: make sure that the call can't still arrive, and look whether it happened."""
        await nobody_stalled()
        self.caller.read_effects()
        write = write_of(output["parked"]["call"])
        happened = write in self.caller.writes[output["run_id"]]
        if happened and write == "export":
            return  # Its webhook settles that.
        resolve = {"result": None} if happened else {"retry": True}
        answer = await self.insist("aw.resume", {"park_id": output["parked"]["id"], "resolve": resolve})
        if write == "payout" and code_of(answer) == "approval_required":  # A retry needs two people too.
            approval = {"park_id": answer["output"]["parked"]["id"], "approve": True, "groups": ["finance"]}
            for by in ("Ann", "Bob"):
                await self.insist("aw.resume", approval | {"by": by})

    async def pause(self, most):
        await asyncio.sleep(self.rng.uniform(0, most))

    def chance(self, share):
        return self.rng.random() < share

    async def _state(self):
        return output_of(await self.ask("aw.status")).get("state")

    async def _may_have_lost_its_end(self):
        """A failover, or `proceed`, may leave a run open. The session's next request closes it."""
        seen = self.caller.seen
        disturbed = any(ended > self._born for _, ended in seen.failovers + seen.unrecorded)
        return disturbed and await self._state() == "running"


async def queue(talk, agents=("teller",)):
    """Several turns at once, so that they have to queue."""
    for _ in range(talk.rng.randint(1, 4)):
        await talk.send(talk.rng.choice(agents))


async def team(talk):
    await queue(talk, TELLERS)


async def deadline(talk):
    talk.codes |= {
        "timeout",
        "invoke_failed",
    }  # Each of an agent's models may be cut short for the other's sake.
    for _ in range(talk.rng.randint(1, 2)):
        await talk.send(talk.rng.choice(TELLERS), deadline_ms=talk.rng.randint(20, 600))


async def outage(talk):
    """The agent has no fallback, so it waits for its provider. Some of the messages bring a file."""
    talk.codes.add("invoke_failed")  # A call that fails alone spends its attempts.
    await talk.send("patient", attaches=talk.chance(0.5))


async def dead_letter(talk):
    """A request expires or fails. An operator retries its dead letter, and its caller may retry at the same time."""
    talk.codes |= {"timeout", "invoke_failed", "session_busy", "needs_force"}
    expires = talk.chance(0.5)
    request = await (talk.send("teller", deadline_ms=0) if expires else talk.send("flaky", unawaited=True))
    answer = await talk.answer(request)
    if answer["ok"] or not answer["error"]["retryable"]:
        return
    letter = await talk.caller.news(request, lambda: request.letter or request.copies > 1, 10)
    retries = [{}] * talk.chance(0.6)
    if letter and request.letter and not request.letter["wrote"]:
        retries.append({"Aw-Retry": "{position} {position}".format(**request.letter)})
    for headers in talk.rng.sample(retries, len(retries)):
        await talk.send(request.what, like=request, headers=headers)
        await talk.pause(0.3)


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
    earlier = [
        await talk.send("keeper", input=user, attaches=talk.chance(0.3))
        for _ in range(talk.rng.randint(1, 2))
    ]
    await talk.pause(0.5)
    await _forget(talk, earlier, user)
    await talk.ask("recaller", input=user)


async def forget_a_user(talk):
    """The forget names no session of the user's. Half the time, another user shares that session."""
    talk.codes |= {"cancelled", "invalid_resume", "not_found"}
    user, other = {"user_id": talk.session.id}, {"user_id": f"{talk.session.id}'s friend"}
    if shared := talk.chance(0.5):
        await talk.ask("greeter", input=other)
    earlier = [
        await talk.send("keeper", input=user, attaches=talk.chance(0.3))
        for _ in range(talk.rng.randint(1, 2))
    ]
    await talk.pause(talk.rng.choice((0.3, 2)))
    await _forget(talk, earlier, user | {"session_id": f"not {talk.session.id}"})
    await talk.ask("recaller", input=other if shared else user)


async def _forget(talk, earlier, user):
    """Then look for what it should have erased."""
    while "not_erased" in output_of(await talk.insist("aw.forget", user)):
        pass  # NATS failed again and again during the search of a stream. The manual says to forget again.
    await talk.ask("aw.history")
    for request in earlier:
        if run_id := output_of(answer := await talk.answer(request)).get("run_id"):
            await talk.ask("aw.result", input={"run_id": run_id})
        if is_complete(answer):
            # A copy that seems older than a waiting requester's response counts as answered by that.
            await asyncio.sleep(talk.caller.seen.skew if request.waits else 0)
            await talk.ask(request.what, like=request)


async def approval(talk):
    talk.codes |= {"invalid_resume", "approval_required"}
    request = await talk.send(talk.rng.choice(("clerk", "supervisor")), waits=True)
    if park := await talk.park_of(request):
        if talk.chance(0.4):
            await talk.send("greeter")  # A side turn
        await talk.pause(0.2)
        await talk.decide(park, "Ann")
        if talk.chance(0.3):
            await talk.decide(park, "Bob")
    await talk.see_through(request)


async def two_people(talk):
    """Ann approves twice, and Sam isn't in finance. Only Bob, who may decide at the same moment, makes it two."""
    talk.codes |= {"invalid_resume", "approval_required"}
    request, decisions = await talk.send("treasurer", waits=True), []
    if park := await talk.park_of(request):
        for by in talk.rng.sample(("Ann", "Ann", "Sam", "Bob"), 4):
            decision = {"park_id": park["id"], "by": by, "approve": talk.chance(0.9)}
            decision["groups"] = ["support" if by == "Sam" else "finance"]
            decisions.append(talk.insist("aw.resume", decision, after=talk.rng.uniform(0, 0.2)))
        await asyncio.gather(*decisions)


async def checked(talk):
    await talk.send("wirer", input={"drops": talk.rng.choice(("before", "after", "never"))})


async def takeover(talk):
    await talk.send("teller")
    await talk.insist("aw.take_over", {"by": "Sam"})
    await talk.send("teller")
    await talk.insist("aw.say", {"by": "Sam", "text": "Sam here."})
    await talk.pause(0.3)
    await talk.insist("aw.hand_back", {"by": "Sam"})
    await talk.send("teller")


async def rollout(talk):
    """The agent gives a share of new sessions to another, and that share changes with the pack."""
    for _ in range(talk.rng.randint(2, 3)):
        await talk.send("proven")
        await talk.pause(3)


async def stream(talk):
    """Someone follows the session's live events, on a link that keeps dropping."""
    talk.codes.add("invoke_failed")
    events, requests = talk.caller.seen.streamed.setdefault(talk.session, []), []

    def has_heard_all():
        if not (requests and all(request.answers for request in requests)):
            return False
        ends = {event["body"]["output"]["run_id"] for event in events if is_end(event)}
        runs = {request.answers[0]["output"]["run_id"] for request in requests if request.answers[0]["ok"]}
        return (
            runs <= ends or time.monotonic() > max(request.answered_at for request in requests) + LONG_AFTER
        )

    async with asyncio.TaskGroup() as group:
        group.create_task(
            talk.consoles.listen(talk.session, events, random.Random(talk.rng.random()), has_heard_all)
        )
        await talk.pause(0.1)
        requests += [await talk.send("narrator") for _ in range(talk.rng.randint(1, 2))]
        for request in requests:
            await talk.answer(request)


async def withdrawal(talk):
    """An approval races with a cancel, a forget, the request's deadline or the user's change of mind."""
    talk.codes |= {"cancelled", "invalid_resume", "approval_required", "not_found", "timeout"}
    how = talk.rng.choice(("cancel", "forget", "deadline", "message"))
    request = await talk.send("clerk", waits=True, deadline_ms=1500 if how == "deadline" else None)
    if park := await talk.park_of(request):
        await talk.pause(1.5 if how == "deadline" else 0)
        if how == "message":
            await talk.send("quitter")
            await talk.pause(0.1)
        if talk.chance(0.6):
            await talk.decide(park, "Ann")
        await talk.pause(0.1)
        if how == "cancel":
            await talk.send("aw.cancel")
        elif how == "forget":
            await _forget(talk, [request], {})
    await talk.see_through(request)


async def expiry(talk):
    talk.codes |= {"park_expired", "invalid_resume", "approval_required"}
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
        await talk.insist("aw.complete", {"token": writes["export"]["token"], "result": "sent"})


async def sleep(talk):
    await talk.send("sleeper", waits=True, timer=True)


STORIES = {
    story.__name__: story
    for story in (
        queue,
        team,
        deadline,
        outage,
        dead_letter,
        cancel,
        interrupt,
        forget,
        forget_a_user,
        approval,
        two_people,
        checked,
        takeover,
        rollout,
        stream,
        withdrawal,
        expiry,
        webhook,
        sleep,
    )
}
OF_EARLIER_RELEASES = (
    "queue",
    "team",
    "deadline",
    "cancel",
    "interrupt",
    "approval",
    "expiry",
    "webhook",
    "sleep",
)
"""The stories that are lived until an upgrade is over."""
