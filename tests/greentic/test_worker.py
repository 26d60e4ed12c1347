"""Greentic's own worker, with its canned agent, beside ours."""

import json
from pathlib import Path

import pytest
from nats.js.errors import NotFoundError

from tests.greentic.programs import start_their_worker
from tests.harness.waiting import until

pytestmark = pytest.mark.greentic
MIGRATING = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
HEADERS = {"Greentic-Tenant": "acme", "Greentic-Env": "prod"}
BODY = {"target": "greeter", "operation": "", "mode": "await", "input": {"user_text": "hi"}}


def request(headers=(), without=(), raw=None, **fields):
    headers, body = (
        {name: value for name, value in part.items() if name not in without}
        for part in (HEADERS | dict(headers), BODY | fields)
    )
    return headers, json.dumps(body).encode() if raw is None else raw


SAME = {
    "as the runner sends it": request(),
    "with an idempotency key": request({"Greentic-Idempotency-Key": "k"}),
    "with a dispatch id": request({"Greentic-Dispatch-Id": "abc-123"}),
    "with an odd dispatch id": request({"Greentic-Dispatch-Id": "a b/c"}),
    "with no env": request({"Greentic-Tenant": "default"}, without=["Greentic-Env"]),
    "with `text`": request(input={"text": "hi"}),
    "with a string for its input": request(input="hi"),
    "with no text": request(input={}),
    "with null for its input": request(input=None),
    "with a list for its input": request(input=[1]),
    "with a number for its text": request(input={"user_text": 7}),
    "with Unicode and a NUL": request(input={"user_text": "héllo 😀 \0"}),
    "with 500 KB of text": request(input={"user_text": "x" * 500_000}),
    "with a session": request(input={"user_text": "hi", "session_id": "s"}),
    "with a numbered session": request(input={"user_text": "hi", "session_id": 7}),
    "with a session id of 1 KB": request(input={"user_text": "hi", "session_id": "s" * 1024}),
    "with an unresolved template for attachments": request(input={"user_text": "hi", "attachments": ""}),
    "conversational": request(input={"user_text": "hi", "conversational": True}),
    "with an operation": request(operation="run"),
    "with an unknown field": request(colour="red"),
    "with a deadline": request(deadline_ms=30_000),
    "with null for its deadline": request(deadline_ms=None),
    "not JSON": request(raw=b"{oops"),
    "empty": request(raw=b""),
    "not UTF-8": request(raw=b'{"target": "\xff"}'),
    "a list": request(raw=b"[]"),
    "with no target": request(without=["target"]),
    "with a number for its target": request(target=7),
    "with an unknown mode": request(mode="later"),
    "with a negative deadline": request(deadline_ms=-1),
    "with text for its deadline": request(deadline_ms="soon"),
}
DIFFERENT = {
    # The row in the manual: the request, their outcome, and ours. None is silence.
    "An unknown agent": (request(target="nobody"), "invoke_failed", "agent_not_found"),
    "`fire_and_forget`": (request(mode="fire_and_forget"), "ok", None),
    "A deadline that has passed": (request(deadline_ms=0), "ok", None),
    "No tenant header": (request(without=[*HEADERS]), "invalid_request", "ok"),
    "A tenant or env with a colon or a slash": (
        request({"Greentic-Tenant": "a:b", "Greentic-Env": "a/b"}),
        "invalid_request",
        "invalid_request",
    ),
    "A tenant or env with another character": (
        request({"Greentic-Tenant": "a+b"}),
        "invoke_failed",
        "invalid_request",
    ),
    "No `operation`, `mode` or `input`": (
        request(without=["operation", "mode", "input"]),
        "invalid_request",
        "ok",
    ),
    "An `operation` that starts with `aw.`": (request(operation="aw.nothing"), "ok", "invalid_request"),
    "A `session_id` that is no string or whole number": (
        request(input={"user_text": "hi", "session_id": ["s"]}),
        "ok",
        "invalid_request",
    ),
}
REQUESTS = SAME | {row: sent for row, (sent, _, _) in DIFFERENT.items()}
OURS_ALONE = {"run_id", "usage", "version", "retryable", "Greentic-Dispatch-Id", "Aw-Replayed"}
"""Fields and headers that only we send. The manual lists them."""


async def answer_to(world, name, headers, body):
    """None if the worker has answered a later request of that session, and not this one."""
    ids = {"Greentic-Correlation-Id": (correlation := f"{name} {len(world.answers)}")}
    await world.nc.publish(f"{world.root}.request.v1", body, headers=headers | ids)
    if name not in DIFFERENT or None not in DIFFERENT[name][1:]:
        return await world.answer(correlation)
    later = {"Greentic-Correlation-Id": f"after {correlation}", "Greentic-Idempotency-Key": correlation}
    await world.nc.publish(f"{world.root}.request.v1", json.dumps(BODY).encode(), headers=HEADERS | later)
    await world.answer(f"after {correlation}")
    return next(iter(world.answers_to(correlation)), None)


def comparable(answer):
    """Without what only we send, the error's words, the made-up token counts and the correlation id."""
    ignored = OURS_ALONE | {"message", "tokens_in", "tokens_out", "Greentic-Correlation-Id"}

    def strip(value):
        if isinstance(value, list):
            return [*map(strip, value)]
        return (
            {k: strip(v) for k, v in value.items() if k not in ignored} if isinstance(value, dict) else value
        )

    return strip({"headers": answer.headers, **answer.body})


async def their_worker(world, **settings):
    worker = start_their_worker(
        world._environment(settings), world.folder / f"theirs-{len(world.replicas)}.log"
    )
    world.replicas.append(worker)

    async def answers():
        probe = {"Greentic-Correlation-Id": f"probe {worker.pid}"}
        await world.nc.publish(f"{world.root}.request.v1", b"", headers=probe)
        return world.answers_to(probe["Greentic-Correlation-Id"])

    await until(answers)
    return worker


@pytest.mark.parametrize("jetstream", ["on", "off"])
async def test_both_workers_answer_alike_except_as_the_manual_says(world, jetstream):
    world.configure(packs="", jetstream=jetstream)
    worker = await their_worker(world)
    theirs = {name: await answer_to(world, name, *sent) for name, sent in REQUESTS.items()}
    if jetstream == "on":
        await world.drained()
    worker.kill()
    await world.start()
    ours = {name: await answer_to(world, name, *sent) for name, sent in REQUESTS.items()}

    for name in SAME:
        assert comparable(ours[name]) == comparable(theirs[name]), name
    outcomes = {row: tuple(side[row] and side[row].code for side in (theirs, ours)) for row in DIFFERENT}
    assert outcomes == {row: expected[1:] for row, expected in DIFFERENT.items()}
    assert [row for row in DIFFERENT if f"| {row}" not in MIGRATING] == []
    assert [name for name in OURS_ALONE if f"`{name}`" not in MIGRATING] == []


async def queue_some(world, name):
    names = [f"{name} {number}" for number in range(20)]
    for each in names:
        headers = HEADERS | {"Greentic-Correlation-Id": each}
        await world.js.publish(f"{world.root}.request.v1", json.dumps(BODY).encode(), headers=headers)
    return names


async def replies_to(world, names):
    await world.drained()
    return [[answer.output["reply"] for answer in world.answers_to(name)] for name in names]


async def test_a_stream_and_its_backlog_are_adopted_and_handed_back(world):
    world.configure(packs="")
    worker = await their_worker(world)
    await world.drained()
    worker.kill()
    made = (await world.js.stream_info(world.stream)).created
    backlog = await queue_some(world, "for us")
    replica = await world.start(AW_SERVE_REPLY="Ours")
    assert await replies_to(world, backlog) == [["Ours"]] * 20
    assert await replica.terminate() == 0

    backlog = await queue_some(world, "for them")
    await their_worker(world, AW_SERVE_REPLY="Theirs")
    assert await replies_to(world, backlog) == [["Theirs"]] * 20
    assert (await world.js.stream_info(world.stream)).created == made


async def test_their_worker_takes_a_backlog_from_a_stream_that_we_made(world):
    world.configure(packs="")
    with pytest.raises(NotFoundError):
        await world.js.stream_info(world.stream)
    assert await (await world.start()).terminate() == 0
    backlog = await queue_some(world, "for them")
    await their_worker(world, AW_SERVE_REPLY="Theirs")
    assert await replies_to(world, backlog) == [["Theirs"]] * 20
