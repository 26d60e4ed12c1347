"""A run's and a session's live events, picked up at any moment and from any console."""

import asyncio
import signal

from aw_serve.console.streams.feeds import MOST_UNREAD
from tests.chat.conftest import open_shop
from tests.harness.proxy import Proxy
from tests.harness.streams import kinds, listening, said
from tests.harness.waiting import until

TURN = {"agent": "dictated", "text": "hi", "session": "s"}
OPENING = ["input.message", "session.activated", "turn.started"]
ANSWER, CALL = ["model.started", "model.completed"], ["tool.started", "tool.completed"]
CLOSING = ["turn.completed", "session.idled", "response"]


async def test_a_turn_is_picked_up_in_mid_answer_by_each_route_from_another_console(world, console, model):
    other = await console.another()
    async with listening(console, "/v1/turns", TURN, key="m1") as first:
        await (await model.asked()).end("Looking.", "track", parcel="P1")
        await (answer := await model.asked()).say("It is ")
        await first.has_said("It is ")
    run = f"/v1/runs/{first.events[0]['run_id']}/events"
    await answer.say("on its ")
    async with (
        listening(other, run, after=first.last_id) as rest,
        listening(other, "/v1/turns", TURN, key="m1", after=first.last_id) as repeated,
        listening(other, "/v1/conversation/events", session="s", after=first.last_id) as session,
        listening(other, run) as late,
    ):
        for each in (rest, repeated, session, late):
            await each.has_said("on its ")
        await answer.end("way.")
        await asyncio.gather(rest.to_end(), repeated.to_end(), late.to_end(), session.up_to("response"))
    async with listening(console, run) as stored:
        await stored.to_end()
    for events in (
        *(first.events + each.events for each in (rest, repeated, session)),
        late.events,
        stored.events,
    ):
        assert (kinds(events), said(events)) == (
            [*OPENING, *ANSWER, *CALL, *ANSWER, *CLOSING],
            "Looking.|It is on its way.|",
        )
        assert events[-1]["output"]["reply"] == "It is on its way."
        assert len({event["id"] for event in events}) == len(events)
    started, completed = (event for event in stored.events if event["type"] in CALL)
    assert (started["args"], completed["result"]) == ({"parcel": "P1"}, {"parcel": "P1", "of": None})
    assert len(model.requests) == 2
    done = await console.request("GET", run, headers={"Last-Event-ID": stored.last_id})
    wrong = await console.request("GET", run, headers={"Last-Event-ID": "7; DROP"})
    assert (done.status, wrong.status) == (204, 422)


async def test_any_id_of_a_finished_run_gives_exactly_the_rest(console):
    run = f"/v1/runs/{(await console.turn('payer')).json['output']['run_id']}/events"
    async with listening(console, run) as whole:
        ids = [event["id"] for event in await whole.to_end()]
    for number, last in enumerate(ids[:-1], 1):
        async with listening(console, run, after=last) as rest:
            assert [event["id"] for event in await rest.to_end()] == ids[number:]


async def test_a_crash_takes_back_only_an_answer_that_changes(world, console, model):
    async with listening(console, "/v1/turns", TURN) as stream:
        await (await model.asked()).say("You will ")
        await stream.has_said("You will ")
        world.replicas[0].kill()
        run = stream.events[0]["run_id"]
        await until(lambda: run_is_orphaned(console, run))
        async with listening(console, f"/v1/runs/{run}/events", after=stream.last_id) as rest:
            await world.start()
            await (await model.asked()).end("Sorry, you won't.")
            await asyncio.gather(stream.to_end(), rest.to_end())
    assert said(stream.events) == said(rest.events) == "Sorry, you won't.|"
    assert kinds(stream.events) == [*OPENING, "model.started", *ANSWER, *CLOSING]


async def run_is_orphaned(console, run):
    return (
        not (await console.get("/v1/runs", state="running")).json["runs"]
        and (await console.get(f"/v1/runs/{run}")).status == 200
    )


async def test_a_sessions_stream_has_a_side_turn_and_an_approvals_outcome_wherever_it_is_picked_up(
    world, console
):
    async with listening(console, "/v1/conversation/events", session="s") as whole:
        parked = await world.ask("clerk", "Refund it.", session="s")
        await whole.up_to("response")
        await world.ask("plain", "Any news?", session="s")
        await whole.up_to("response")
        await world.resume(parked, approve=True)
        assert (await whole.up_to("response"))["output"]["reply"] == "Refunded."
        await world.ask("plain", "Thanks.", session="s")
        await whole.up_to("response")
    assert [e["text"] for e in whole.events if e["type"] == "input.message"] == [
        "Refund it.",
        "Any news?",
        "Thanks.",
    ]

    def places(events):
        return sorted(
            (event.get("run_id") or event["output"]["run_id"], event["type"])
            for event in events
            if event["type"] != "model.delta"
        )

    for number in range(1, len(whole.events), 3):
        async with listening(
            console, "/v1/conversation/events", session="s", after=whole.events[number - 1]["id"]
        ) as rest:
            while len(places(rest.events)) < len(places(whole.events[number:])):
                await rest.up_to(None)
        assert places(rest.events) == places(whole.events[number:])
    async with listening(console, f"/v1/runs/{parked.output['run_id']}/events") as run:
        assert (kinds(await run.to_end()).count("response"), run.events[-1]["ok"]) == (1, True)


async def test_what_nats_loses_comes_from_the_ledger(world, model):
    async with Proxy(world.nats_url) as proxy, (console := open_shop(world, model)).http:
        await asyncio.gather(console.start(nats=proxy.url), world.start())
        async with listening(console, "/v1/conversation/events", session="s") as stream:
            proxy.close()
            await world.ask("payer", session="s")
            assert (await stream.up_to("response"))["output"]["reply"] == "Paid."
            sent = await world.send("dictated", session="s")
            answer = await model.asked()
            proxy.open = True
            await stream.up_to("model.started")
            await answer.end("Back.")
            await stream.up_to("response")
    assert (said(stream.events), (await world.answer(sent)).code) == ("Paid.|Back.|", "ok")


async def test_a_cancel_and_a_forget_end_a_runs_stream(world, console, model):
    for operation, code in (("cancel", "cancelled"), ("forget", "cancelled")):
        await world.send("dictated", session="s")
        await model.asked()
        (turn,) = (await console.get("/v1/conversation", session="s", limit=1)).json["turns"][-1:]
        assert (turn["state"], turn["items"]) == ("running", [{"kind": "user", "text": "hi"}])
        async with listening(console, f"/v1/runs/{turn['run_id']}/events") as stream:
            await stream.up_to("model.started")
            await world.operate(operation, "s")
            assert (await stream.to_end())[-1]["error"]["code"] in (code, "not_found")


async def test_a_stopping_console_ends_the_streams_that_can_be_picked_up(console):
    async with listening(console, "/v1/conversation/events", session="s") as stream:
        console.process.signal(signal.SIGTERM)
        assert (await stream.to_end(), await console.process.exited()) == ([], 0)


async def test_a_turn_that_nobody_listens_to_publishes_nothing(world, console):
    heard = []

    async def hear(message):
        if f".{world.stream}." in message.subject and ".feeds." in message.subject:
            heard.append(message.subject)

    await world.nc.subscribe("_INBOX.aw-serve.>", cb=hear)
    await console.turn("payer", session="quiet")
    await world.nc.flush()
    assert heard == []
    async with listening(console, "/v1/turns", {"agent": "payer", "text": "hi"}) as stream:
        await stream.to_end()
    await until(lambda: heard)


async def test_a_listener_that_stops_reading_is_cut_off_and_slows_nobody(world, console):
    text, count = "x" * 200_000, 2 * MOST_UNREAD + 20
    async with listening(console, "/v1/conversation/events", session="s") as stuck:
        for _ in range(count):
            assert (await world.ask("broken", text, session="s")).code == "invoke_failed"
        heard = kinds(await stuck.to_end()).count("response")
    assert 0 < heard < count
