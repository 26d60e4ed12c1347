"""Accounts, streams and permissions that refuse things for good."""

import json

import pytest

from aw_bridge import Unavailable
from tests.harness.topologies import needs_nats
from tests.harness.waiting import until

ACCOUNT = "no_auth_user: me\naccounts {A {jetstream: %s, limits {max_payload: %d}, users: [{user: me}]}}\n"


async def test_an_accounts_own_max_payload_is_kept_to(bare):
    world = await bare(ACCOUNT % ("enabled", 8192)).open()
    replica = await world.start(results_stream="outcomes")
    answer = await world.ask("wordy", look=9000)
    assert (answer.code, answer.output["trail_truncated"], (await world.ask("echo")).code) == (
        "ok",
        True,
        "ok",
    )
    async with world.client() as client:
        with pytest.raises(ValueError, match="8192"):
            await client.call("echo", "x" * 9000)
    assert len(replica.logged("serving")) == 1
    await world.close()


@pytest.mark.parametrize("megabytes", [10, 60, 64])
async def test_streams_are_made_within_an_accounts_limits(bare, megabytes):
    limits = f"{{max_file: {megabytes}MB, max_bytes_required: true}}"
    world = await bare(ACCOUNT % (limits, 2**20) + "jetstream {limits {duplicate_window: 30s}}").open()
    await world.start(results_stream="outcomes")
    assert [(await world.ask(target)).code for target in ("echo", None)] == ["ok", "invalid_request"]
    await world.drained()
    assert ((await world.js.stream_info("outcomes")).state.messages, len(await world.dead_letters())) == (
        2,
        1,
    )
    assert (await world.js.stream_info(world.stream)).config.discard == "new"
    await world.close()


@pytest.mark.parametrize(
    ("limits", "kept"),
    [({"max_msg_size": 2000}, 3), ({"max_msg_size": 50}, 0), ({"max_msgs": 1, "discard": "new"}, 1)],
    ids=["trimmed", "too small for any", "full"],
)
async def test_a_results_stream_that_refuses_holds_no_slot(world, limits, kept):
    name = f"{world.name}-results"
    await world.js.add_stream(name=name, subjects=[f"{name}.results"], **limits)
    await world.start(results_stream=name, concurrency=1)
    assert [(await world.ask("wordy", look=9000)).code for _ in range(3)] == ["ok"] * 3
    await world.drained()
    assert (await world.js.stream_info(name)).state.messages == kept
    assert [letter["reason"] for letter in await world.dead_letters()] == ["result_refused"] * (3 - kept)


@pytest.mark.parametrize(
    ("limits", "error", "said"),
    [
        ({"max_msg_size": 1000}, ValueError, "size"),
        ({"max_msgs": 1, "discard": "new"}, Unavailable, "maximum messages"),
    ],
)
async def test_the_client_says_why_a_stream_refused(world, limits, error, said):
    await world.js.add_stream(name=world.stream, subjects=[f"{world.root}.request.v1"], **limits)
    await world.js.publish(f"{world.root}.request.v1", b"{}")
    async with world.client(timeout=10) as client:
        with pytest.raises(error, match=said):
            await client.call("echo", "x" * 2000)


def denying(subjects):
    return 'no_auth_user: me\nauthorization {users: [{user: me, permissions: {publish: {deny: ["?"]}}}]}'.replace(
        "?", subjects
    )


async def test_the_client_says_when_it_may_not_publish(bare):
    async with bare(denying("*.request.v1")).client(timeout=10) as client:
        with pytest.raises(Unavailable, match="denies publishing"):
            await client.call("echo", "hi")


async def test_denied_acks_are_named_and_no_request_is_taken(bare):
    world = await bare(denying("$JS.ACK.>")).open()
    replica = world.spawn(lease_seconds=0.5)
    await replica.says("denies acks")
    await until(lambda: replica.logged("can't take requests"))
    await world.send("echo")
    code, said = await world.cli("status")
    assert (code, "denies acks" in said, world.answers) == (1, True, [])
    (world.folder / "nats.conf").write_text(denying("nothing"))
    world.nats_server.stop()
    world.nats_server.start()
    await replica.ready()
    await until(lambda: world.nc.is_connected)
    await world.drained()
    await world.close()


async def test_headers_that_leave_no_room_for_an_outcome_hold_no_slot(bare):
    world = await bare(ACCOUNT % ("enabled", 8192)).open()
    await world.start(results_stream="outcomes", concurrency=1)
    headers = {"Greentic-Correlation-Id": "c" * 4000, "Greentic-Dispatch-Id": "d" * 3950}
    body = b'{"target": "echo", "input": {"session_id": "s"}}'
    await world.nc.publish(f"{world.root}.request.v1", body, headers=headers)
    assert (await world.ask("echo")).code == "ok"
    assert [letter["reason"] for letter in await world.dead_letters()] == ["result_refused"]
    await world.close()


async def test_a_dead_letter_is_cut_to_fit_its_stream(world):
    name = f"{world.stream}-dead"
    await world.js.add_stream(name=name, subjects=[f"{name}.*"], max_msg_size=1000)
    await world.start()
    assert (await world.ask(None, "x" * 5000)).code == "invalid_request"
    assert [(letter["reason"], letter["cut"]) for letter in await world.dead_letters()] == [
        ("invalid_request", True)
    ]


async def test_status_says_when_dead_letters_have_no_stream(bare):
    world = await bare(ACCOUNT % ("{max_streams: 1}", 2**20)).open()
    await world.start()
    code, said = await world.cli("status")
    assert (code, "dead letters are only logged" in said) == (1, True)
    await world.close()


@pytest.mark.parametrize(
    ("denied", "said"), [("$JS.API.CONSUMER.MSG.NEXT.>", "MSG.NEXT"), ("*.response.v1", "response.v1")]
)
async def test_a_denied_pull_or_response_is_named(bare, denied, said):
    world = await bare(denying(denied)).open()
    await world.cli("setup")
    await world.send("echo")
    await world.spawn().says(said)
    code, status = await world.cli("status")
    assert (code, said in status) == (1, True)
    await world.close()


async def test_a_paused_consumer_is_named(own_world):
    needs_nats(2, 11)
    world = own_world
    replica = await world.start()
    pause = json.dumps({"pause_until": "2099-01-01T00:00:00Z"}).encode()
    await world.nc.request(f"$JS.API.CONSUMER.PAUSE.{world.stream}.agentic-workers", pause, 10)
    await replica.says("paused")
    code, said = await world.cli("status")
    assert (code, "paused" in said) == (1, True)


async def test_large_requests_are_pulled_by_their_bytes(world):
    await world.cli("setup")
    sent = [await world.send("looker", look="gate", padding="x" * 900_000) for _ in range(60)]
    replica = await world.start()
    await world.running("look", 30)
    assert (await world.cli("status"))[0] == 0
    assert await replica.metric("aw_in_flight") <= 40
    world.open_gate()
    assert {(await world.answer(one)).code for one in sent} == {"ok"}
