import asyncio
import json
import random
import threading
from base64 import b64encode
from types import SimpleNamespace

import pytest

from aw_bridge import Unavailable
from aw_mock import FakeProvider
from aw_runtime import Attachment, ModelAnswer, ToolCall
from aw_serve.attachments.budget import ByteBudget
from aw_serve.attachments.store import AttachmentStore
from tests.harness.cut_off import cut_off_after_gate
from tests.harness.documents import docx, paragraph
from tests.harness.proxy import Proxy
from tests.harness.rememberer import Rememberer
from tests.harness.waiting import until
from tests.harness.world import EACH_SETUP

MB = 10**6
STREAM = "OBJ_aw-attachments"


class Reader:
    """Replies with the sizes of the files that it was shown. It pays first if it is asked to."""

    async def complete(self, request, on_text):
        self.files = [file.data for message in request.messages for file in message.attachments or ()]
        self.text = str(request.messages)
        if request.messages[-1].role == "user" and request.messages[-1].content.endswith("pay"):
            return ModelAnswer(tool_calls=[ToolCall("", "pay", {})])
        return ModelAnswer(json.dumps([*map(len, self.files)]))


@pytest.fixture
async def world(own_world):
    """With a server of its own, as the object store's name is fixed."""
    with FakeProvider(model := Reader()) as fake:
        llm = {"provider": "openai", "model": "gpt-4o-mini", "base_url": f"{fake.url}/v1"}
        own_world.serve_agents(
            reader={"llm": llm, "attachments": True, "tools": ["pay"], "limits": {"max_history_turns": 200}},
            blind={"llm": llm},
        )
        own_world.model = model
        yield own_world


def pdf(world, size, name="bill.pdf"):
    (path := world.folder / name).write_bytes(b"%PDF-MARK" + random.randbytes(size - 9))
    return path


async def stored(world):
    """In NATS's object store and in Redis, in whole hundreds of kilobytes."""
    async with world.redis() as redis:
        in_redis = sum([await redis.memory_usage(key) or 0 for key in await redis.keys()])
    in_nats = sum(s.state.bytes for s in await world.js.streams_info() if s.config.name == STREAM)
    return in_nats // 100_000, in_redis // 100_000


@EACH_SETUP
@pytest.mark.parametrize("size", [5 * MB, 210_000])
async def test_a_pdf_reaches_the_provider_whole_is_stored_once_and_is_forgotten(world, setup, size):
    await world.start(**setup)
    path = pdf(world, size)
    async with world.client() as client:
        assert (await client.call("reader", "Read it.", session="s", attachments=[path])).reply == f"[{size}]"
        assert (await client.call("reader", "Again.", session="s")).reply == f"[{size}]"
        assert (await client.call("reader", "And this.", session="s", attachments=[path])).ok
        assert world.model.files == [path.read_bytes()] * 2
        assert await stored(world) == ((50, 0) if size > MB else (0, 2 * ("redis" not in setup)))
        assert await client.forget("s")
        assert (await client.call("reader", "And now?", session="s")).reply == "[]"
    assert (await stored(world), "MARK" in await world.stored_text()) == ((0, 0), False)
    assert not any(s.config.name == STREAM and s.state.messages for s in await world.js.streams_info())


async def test_attachments_outlive_a_crash_and_a_park(world):
    replica = await world.start()
    files = [pdf(world, 2 * MB), pdf(world, 1000, "small.pdf")]
    async with world.client() as client:
        parked = await client.call("reader", "pay", session="s", attachments=files, input={"ask_first": True})
        replica.kill()
        await world.start()
        done = await client.resume("s", parked.parked.id, approve=True)
    assert (done.reply, world.model.files) == ("[2000000, 1000]", [path.read_bytes() for path in files])
    assert (
        'attaches "bill.pdf" (application/pdf, 2000000 bytes)'
        in (await world.cli("runs", "show", done.output.run_id))[1]
    )


async def test_a_callers_own_object_is_its_tenants_and_is_left_alone(world):
    await world.start()
    store = await object_store(world)
    await store.put("acme/scans/a b.pdf", data := pdf(world, MB).read_bytes())
    async with world.client(tenant="acme") as acme, world.client(tenant="other") as other:
        for name in ("acme/scans/a b.pdf", "scans/a b.pdf"):
            files = [{"media_type": "application/pdf", "object": name}]
            assert (await acme.call("reader", "go", session=name, attachments=files)).reply == f"[{MB}]"
            assert (await other.call("reader", "go", attachments=files)).error.code == "invalid_request"
        assert await acme.forget(name)
        assert (await store.get("acme/scans/a b.pdf")).data == data
        await store.put("acme/scans/a b.pdf", b"something else")
        assert (await acme.call("reader", "again", session="acme/scans/a b.pdf")).reply == "[]"


async def object_store(world):
    """A replica makes it, if an agent takes attachments."""

    async def made():
        return any(stream.config.name == STREAM for stream in await world.js.streams_info())

    await until(made)
    return await world.js.object_store("aw-attachments")


async def test_any_client_can_read_what_ours_stored_and_a_forget_takes_only_its_sessions(world):
    await world.start()
    path = pdf(world, 2 * MB)
    async with world.client(tenant="a") as one, world.client(tenant="b") as two:
        calls = [client.call("reader", "go", session="s", attachments=[path]) for client in (one, one, two)]
        assert all(response.ok for response in await asyncio.gather(*calls))
        assert await stored(world) == (40, 0)
        await one.forget("s")
    store = await world.js.object_store("aw-attachments")
    (left,) = await store.list()
    assert (left.name[:2], (await store.get(left.name)).data) == ("b/", path.read_bytes())


async def test_attachments_expire_with_their_session_and_no_sooner(world):
    await world.start(session_ttl_seconds=4, result_ttl_seconds=4)
    files = [pdf(world, 2 * MB), pdf(world, 210_000, "small.pdf")]
    async with world.client() as client:
        for session in ("idle", "busy"):
            await client.call("reader", "go", session=session, attachments=files)

        async def only_the_busy_ones_are_left():
            await asyncio.sleep(0.25)  # So that the first turn stays in the history.
            assert (await client.call("reader", "go", session="busy")).reply == "[2000000, 210000]"
            return (await stored(world))[0] == 20

        await until(only_the_busy_ones_are_left)

    async def none_are_left():
        return await stored(world) == (0, 0)

    await until(none_are_left)


async def test_a_refused_attachment_leaves_a_parked_run_as_it_was(world):
    await world.start()
    parked = await world.ask("reader", "pay", session="s", ask_first=True)
    entry = {"media_type": "image/png", "data": b64encode(b"png").decode()}
    store = await object_store(world)
    await store.put("default/huge", bytes(20 * 2**20 + 1))
    await store.put("default/latin", "café".encode("latin-1"))
    for files, message in (
        ([entry] * 11, "at most 10"),
        ([entry | {"media_type": "video/mp4"}], "doesn't take 'video/mp4'"),
        ([{"media_type": "image/png", "object": "absent"}], "has no 'default/absent'"),
        ([{"media_type": "image/png", "object": "huge"}], "over 20 MiB"),
        ([{"media_type": "text/plain", "object": "latin"}], "not UTF-8"),
    ):
        refused = await world.ask("reader", session="s", attachments=files)
        assert (refused.code, message in refused.body["error"]["message"]) == ("invalid_request", True)
    assert (await world.resume(parked, approve=True)).code == "ok"
    assert (await world.ask("blind", attachments=[entry] * 11)).output["reply"] == "[]"


async def test_the_client_stores_nothing_that_would_be_refused(world):
    async with world.client() as client:
        for files in ([pdf(world, 20 * 2**20 + 1)], [pdf(world, 2 * MB, "b.pdf")] * 11):
            assert (await client.call("reader", "go", attachments=files)).error.code == "invalid_request"
    assert await stored(world) == (0, 0)


async def test_an_upload_starts_again_after_a_lost_connection(world):
    await world.start()
    async with Proxy(world.nats_url) as proxy:
        (path := pdf(world, 3 * MB)).write_bytes(bytes(2 * MB) + b"CUT HERE" * 10 + bytes(MB))
        world.nats_url, proxy.cut_on = proxy.url, b"CUT HERE"
        async with world.client() as client:
            assert (await client.call("reader", "go", session="s", attachments=[path])).ok
            assert (proxy.cuts, world.model.files) == (1, [path.read_bytes()])
            await client.forget("s")
    assert await stored(world) == (0, 0)


async def test_a_full_object_store_is_reported(world):
    await world.js.create_object_store("aw-attachments", max_bytes=MB)
    async with world.client() as client:
        with pytest.raises(Unavailable, match="can't be stored: JetStream refused"):
            await client.call("reader", "go", attachments=[pdf(world, 2 * MB)])
    assert await stored(world) == (0, 0)


async def test_the_command_attaches_files(world):
    await world.start()
    assert await world.cli("call", "reader", "go", "--attach", str(pdf(world, 500))) == (0, "[500]\n")


async def test_a_replica_limits_the_attachment_bytes_that_it_holds_at_once():
    budget, inside, go = ByteBudget(), [], asyncio.Event()

    async def hold(mebibytes):
        async with budget.hold("acme", mebibytes * 2**20):
            inside.append(mebibytes)
            await go.wait()

    tasks = asyncio.gather(*map(hold, (40, 20, 200, 3, 1)))
    await until(lambda: 1 in inside)
    assert inside == [40, 20, 1]
    go.set()
    await tasks
    assert inside[3:] == [200, 3]


@pytest.mark.parametrize(("large", "ahead"), [(15, 4), (40, 1)])
async def test_another_tenants_file_goes_ahead_of_those_that_wait(large, ahead):
    budget, entered, go = ByteBudget(), [], asyncio.Event()

    async def hold(tenant, mebibytes):
        async with budget.hold(tenant, mebibytes * 2**20):
            entered.append(tenant)
            await go.wait()

    tasks = asyncio.gather(*(hold("big", large) for _ in range(24)), hold("small", 30))
    await until(lambda: entered)
    go.set()
    await tasks
    assert entered.index("small") == ahead


async def test_a_tenants_slow_documents_hold_up_neither_its_pictures_nor_another_tenants_document(
    monkeypatch,
):
    read, go = [], threading.Event()

    def slow_reader(data, media_type, limits):
        if data == b"busy":
            go.wait(10)
        read.append(data.decode())
        return ["Some text."]

    monkeypatch.setattr("aw_runtime.documents.attachments.read_document", slow_reader)
    store = AttachmentStore(SimpleNamespace(ledger=None, retry=None), None)

    def open_file(tenant, media_type, data):
        return asyncio.create_task(store._open(Attachment(media_type), data, tenant, [media_type]))

    documents = [open_file("busy", "text/html", b"busy") for _ in range(8)]
    await open_file("busy", "image/png", b"\x89PNG")
    await open_file("quiet", "text/html", b"quiet")
    assert read == ["quiet"]
    go.set()
    await asyncio.gather(*documents)


def pause_before_each_model_call(world):
    llm = json.loads((world.folder / "packs" / "own" / "reader.json").read_text())["llm"]
    world.serve_agents(reader={"llm": llm, "attachments": True, "middleware": ["pause"]})
    with (world.folder / "packs" / "own" / "tools.py").open("a") as tools:
        tools.write(
            "class Pause:\n    async def before_model(self, request, ctx):\n        await act('model', ctx)\n"
        )
        tools.write("pause = Pause()\n")


async def test_a_replica_that_is_cut_off_from_an_earlier_turns_file_hands_the_turn_back(world):
    pause_before_each_model_call(world)
    async with Proxy(world.redis_url) as proxy, world.client() as client:
        cut_off = await world.start(redis=proxy.url)
        assert (await client.call("reader", "Read it.", session="s", attachments=[pdf(world, 500)])).ok
        sent = await world.send("reader", session="s", model="gate")
        await cut_off_after_gate(world, cut_off, proxy, "model")
        answer = await world.answer(sent)
    assert (answer.code, answer.output.get("reply")) == ("ok", "[500]")


async def test_under_proceed_an_earlier_turns_file_that_redis_has_fails_no_turn(world):
    pause_before_each_model_call(world)
    await world.start(on_ledger_error="proceed")
    async with world.client() as client:
        assert (await client.call("reader", "Read it.", session="s", attachments=[pdf(world, 500)])).ok
    sent = await world.send("reader", session="s", model="gate")
    await world.running("model", 2)
    world.redis_server.stop()
    world.open_gate()
    answer = await world.answer(sent)
    assert (answer.code, answer.output["reply"]) == ("ok", "[]")


@pytest.mark.parametrize("padding", [0, 2 * MB], ids=["in the message", "in the object store"])
async def test_a_text_is_redacted_before_redis_or_the_model_has_it(world, padding):
    agent = json.loads((world.folder / "packs" / "own" / "reader.json").read_text())
    world.serve_agents(reader=agent | {"redact": ["email"]})
    (path := world.folder / "ann@example.com .txt").write_text(
        "From ann@example.com\n" + "and so on " * (padding // 10)
    )
    (clean := world.folder / "clean.txt").write_text("Nothing to hide.")
    first = await world.start()
    async with world.client() as client:
        parked = await client.call(
            "reader", "pay", session="s", attachments=[path, clean], input={"ask_first": True}
        )
        await first.terminate()
        await world.start()
        assert (await client.resume("s", parked.parked.id, approve=True)).ok
    assert ("From [REDACTED_EMAIL]" in world.model.text, "Nothing to hide." in world.model.text) == (
        True,
        True,
    )
    assert "ann@example.com" not in world.model.text + await world.stored_text()


@pytest.mark.parametrize(
    ("takes_files", "content"),
    [
        (True, b"From ann@example.com"),
        (False, "From ann@example.com".encode("utf-16")),
        (True, docx(paragraph("From ann@example.com"))),
    ],
    ids=["UTF-8", "UTF-16", "Word"],
)
async def test_a_text_is_redacted_in_a_dead_letter_and_where_it_is_only_input(world, takes_files, content):
    agent = json.loads((world.folder / "packs" / "own" / "reader.json").read_text())
    world.serve_agents(reader=agent | {"redact": ["email"], "attachments": takes_files})
    data = b64encode(content).decode()
    files = [{"media_type": "text/plain", "name": "bob@example.com", "data": data}]
    await world.start()
    assert (await world.ask("reader", attachments=files)).code == "ok"
    await world.send("reader", attachments=files, fields={"deadline_ms": 0})
    await world.drained()
    kept = (await world.js.get_msg(f"{world.stream}-dead", 1)).data.decode() + await world.stored_text()
    assert [secret for secret in (data, "@example.com") if secret in kept] == []


async def test_setup_makes_the_object_store(world):
    assert "The object store aw-attachments is ready." in (await world.cli("setup"))[1]
    assert (await world.js.stream_info(STREAM)).config.allow_rollup_hdrs


async def test_a_turn_that_goes_on_without_redis_still_has_its_files(world):
    await world.start(on_ledger_error="proceed")
    world.redis_server.stop()
    async with world.client() as client:
        files = [pdf(world, 2 * MB), pdf(world, 1000, "small.pdf")]
        assert (await client.call("reader", "go", attachments=files)).reply == "[2000000, 1000]"


async def test_a_text_counts_towards_compaction_and_is_summed_up_with_its_turn(world):
    with FakeProvider(model := Rememberer()) as fake:
        llm = {"provider": "openai", "model": "any", "base_url": f"{fake.url}/v1"}
        world.serve_agents(long={"llm": llm, "attachments": True, "limits": {"compact_at_tokens": 8000}})
        await world.start()
        (path := world.folder / "notes.txt").write_text("word " * 30_000 + "FACT-a")
        async with world.client() as client:
            await client.call("long", "Read it.", session="s", attachments=[path])
            assert (await client.call("long", "Well?", session="s")).reply == "I know FACT-a."
    assert model.sizes[-1] < 100


async def test_a_stored_document_reaches_the_specialist_as_text_across_a_park_and_is_forgotten(world):
    reader = json.loads((world.folder / "packs" / "own" / "reader.json").read_text())
    transfer = {"provider": "mock", "script": [{"tool_calls": [{"name": "transfer_to_reader"}]}]}
    world.serve_agents(reader=reader, front={"llm": transfer, "handoffs": ["reader"]})
    padding = f"<!--{random.randbytes(MB).hex()}-->"
    (path := world.folder / "claim.bin").write_bytes(docx(paragraph("MARK of the claim") + padding))
    first = await world.start()
    async with world.client() as client:
        assert (await client.call("front", "Look.", session="s", attachments=[path])).ok
        assert "MARK of the claim" in world.model.text
        parked = await client.call("front", "pay", session="s", input={"ask_first": True})
        await first.terminate()
        await world.start()
        assert (await client.resume("s", parked.parked.id, approve=True)).ok
        assert "MARK of the claim" in world.model.text
        assert await client.forget("s")
    assert (await stored(world), "MARK" in await world.stored_text()) == ((0, 0), False)
