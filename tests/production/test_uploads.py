"""Uploads to the object store that overlap."""

import asyncio
import time
from contextlib import aclosing, suppress

import nats

from aw_bridge.connection.access import NatsAccess
from aw_bridge.connection.link import connect
from aw_bridge.jetstream.api import api
from aw_bridge.jetstream.objects import BUCKET, Objects, digest_of
from tests.harness.topologies import nats_cluster
from tests.harness.waiting import until
from tests.harness.world import World


async def test_the_same_file_is_sent_several_times_at_once_on_a_cluster(redis_url, tmp_path):
    """A server refuses the later ones with 10071 or, in recent versions, with 10164."""
    with nats_cluster(tmp_path) as servers:
        world = await World(",".join(server.url for server in servers.values()), redis_url, tmp_path).open()

        async def made():
            with suppress(nats.errors.Error):
                return await world.js.create_object_store(BUCKET, replicas=3)

        try:
            await until(made)
            world.serve_agents(reader={"llm": {"provider": "mock", "script": ["ok"]}, "attachments": True})
            await world.start()
            file = {"media_type": "application/pdf", "data": b"%PDF-" + bytes(800_000)}
            async with world.client() as client:
                calls = [client.call("reader", "go", session=s, attachments=[file]) for s in "abc" * 4]
                assert [response.ok for response in await asyncio.gather(*calls)] == [True] * 12
        finally:
            await world.close()


async def test_the_store_may_be_made_by_another_with_other_settings_meanwhile(own_world):
    async with aclosing(await connect(NatsAccess((own_world.nats_url,)))) as socket:
        other = {"name": f"OBJ_{BUCKET}", "subjects": [f"$O.{BUCKET}.>"], "allow_rollup_hdrs": True}
        putting = Objects(socket).put("root", "acme", "s", b"x")
        name, _ = await asyncio.gather(putting, api(socket, f"STREAM.CREATE.OBJ_{BUCKET}", other))
        assert await Objects(socket).get(name, 1, digest_of(b"x")) == b"x"


async def test_uploads_are_each_found_once_though_their_chunks_are_mixed(own_world):
    async with aclosing(await connect(NatsAccess((own_world.nats_url,)))) as socket:
        objects, files = Objects(socket), {"long": bytes(900_000), "short": b"x", "middling": bytes(300_000)}
        await objects.ensure()
        await asyncio.gather(*(objects.put("root", "acme", *file) for file in files.items()))
        await objects.put("root", "acme", "alone", bytes(400_000))
        await objects.put("another root", "acme", "foreign", b"x")
        before = time.time()
        name = await objects.put("root", "acme", "later", b"y")
        found = [upload async for upload in objects.uploads("root", before)]
        assert sorted(upload.session for upload in found) == ["alone", "long", "middling", "short"]
        async for upload in objects.uploads("root", before):
            assert await objects.remove(upload, before)
        assert [upload.session async for upload in objects.uploads("root", time.time())] == ["later"]
        assert await objects.get(name, 1, digest_of(b"y")) == b"y"
