"""Clusters, credentials and TLS."""

import asyncio
import base64
import binascii
import json
import os
import shutil
import ssl
import time
from base64 import b64encode
from contextlib import aclosing, suppress

import nats
import nkeys
import pytest
from redis.asyncio import Redis

from aw_bridge.connection.access import NatsAccess
from aw_bridge.connection.link import connect
from aw_bridge.connection.nats_client import NatsClient
from aw_serve.local_servers import LocalServer, free_port
from tests.harness.console import Console
from tests.harness.topologies import certificates, nats_cluster, needs_nats, redis_cluster, redis_sentinel
from tests.harness.waiting import until
from tests.harness.world import PACKS, World


async def refused(world, **settings):
    """The one line with which the start stops."""
    code, said = await world.cli(http="off", log_level="error", **settings)
    assert (code, said.count("\n"), "wrong" in said) == (1, 1, False), said
    return said


async def answers(world, **options):
    async with world.client(**options) as client:
        return (await client.call("payer", "hi")).ok


async def test_a_jetstream_cluster_loses_its_leader_under_load(redis_url, tmp_path):
    with nats_cluster(tmp_path) as servers:
        world = await World(",".join(server.url for server in servers.values()), redis_url, tmp_path).open()
        try:
            await world.start_many(2, stream_replicas=3, lease_seconds=5)
            async with world.client() as client:

                async def lane(number):
                    return [
                        await client.call("payer", "hi", session=f"s{number}", input={"pay": 0.05})
                        for _ in range(20)
                    ]

                lanes = asyncio.gather(*map(lane, range(20)))
                await world.running("pay", 100)
                stream = await world.js.stream_info(world.stream)
                assert len(stream.cluster.replicas) == 2
                servers[stream.cluster.leader].stop()
                responses = [response for one in await lanes for response in one]
            assert [response.ok for response in responses] == [True] * 400
            assert sorted(effect["run"] for effect in world.effects()) == sorted(
                r.output.run_id for r in responses
            )
        finally:
            await world.close()


async def test_a_redelivery_that_new_leaders_put_off_is_not_taken_for_one_that_never_comes(
    redis_url, tmp_path
):
    with nats_cluster(tmp_path) as servers:
        world = await World(",".join(server.url for server in servers.values()), redis_url, tmp_path).open()
        step_down = f"$JS.API.CONSUMER.LEADER.STEPDOWN.{world.stream}.agentic-workers"
        try:
            await world.start_many(2, stream_replicas=3, warm="*")
            first = await world.send("putter", "one", session="s", put="gate")
            (await world.running("put")).kill()
            world.open_gate()
            second, began = await world.send("echo", "two", session="s"), time.monotonic()
            while time.monotonic() < began + 10 and not world.answers_to(second):  # Five leases
                with suppress(nats.errors.Error):
                    await world.nc.request(step_down, b"", 1)
                await world.ask("echo")
            assert [(await world.answer(sent)).code for sent in (first, second)] == ["ok", "ok"]
        finally:
            await world.close()


async def test_nats_user_and_password(bare):
    world = bare('authorization {user: me, password: "p@ss/word"}')
    said = await refused(world, nats_user="me", nats_password="wrong")
    assert said == f"aw-serve: GREENTIC_EVENTS_NATS_URL: NATS at {world.nats_url} refused the credentials\n"
    replica = await world.start(nats=world.nats_url.replace("//", "//me:p%40ss%2Fword@"))
    assert await answers(world, user="me", password="p@ss/word")
    assert "p%40ss" not in replica.text


async def test_nats_token(bare):
    world = bare("authorization {token: sesame}")
    assert "refused the credentials" in await refused(world, nats=world.nats_url.replace("//", "//wrong@"))
    await world.start(nats_token="sesame")
    assert await answers(world, token="sesame")


def key_pair(prefix):
    seed = bytes([nkeys.PREFIX_BYTE_SEED | prefix >> 5, (prefix & 31) << 3]) + os.urandom(32)
    return nkeys.from_seed(
        base64.b32encode(seed + binascii.crc_hqx(seed, 0).to_bytes(2, "little")).rstrip(b"=")
    )


def jwt(issuer, subject, **claims):
    def encode(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    body = {
        "iss": issuer.public_key.decode(),
        "sub": subject.public_key.decode(),
        "iat": 1,
        "nats": claims | {"version": 2},
    }
    signed = b".".join(
        encode(json.dumps(part).encode()) for part in ({"typ": "JWT", "alg": "ed25519-nkey"}, body)
    )
    return (signed + b"." + encode(issuer.sign(signed))).decode()


async def test_nats_nkey(bare, tmp_path):
    user = key_pair(nkeys.PREFIX_BYTE_USER)
    world = bare(f"authorization {{users: [{{nkey: {user.public_key.decode()}}}]}}")
    (seed := tmp_path / "user.nk").write_bytes(key_pair(nkeys.PREFIX_BYTE_USER).seed)
    assert "refused the credentials" in await refused(world, nats_nkey_file=seed)
    seed.write_text("not a seed")
    assert "credentials" in await refused(world, nats_nkey_file=seed)
    seed.write_bytes(user.seed + b"\r\n")
    await world.start(nats_nkey_file=seed)
    assert await answers(world, nkey_file=str(seed))


async def test_nats_credentials_file(bare, tmp_path):
    prefixes = (
        nkeys.PREFIX_BYTE_OPERATOR,
        nkeys.PREFIX_BYTE_ACCOUNT,
        nkeys.PREFIX_BYTE_ACCOUNT,
        nkeys.PREFIX_BYTE_USER,
    )
    operator, system, account, user = map(key_pair, prefixes)
    free = dict.fromkeys(("subs", "data", "payload"), -1)
    limits = free | dict.fromkeys(("conn", "mem_storage", "disk_storage", "streams", "consumer"), -1)
    accounts = {system: free, account: limits}
    preload = ", ".join(
        f'{a.public_key.decode()}: "{jwt(operator, a, type="account", limits=own)}"'
        for a, own in accounts.items()
    )
    world = bare(
        f'operator: "{jwt(operator, operator, type="operator")}"\nsystem_account: {system.public_key.decode()}\n'
        f"resolver: MEMORY\nresolver_preload: {{{preload}}}\n"
    )
    (creds := tmp_path / "user.creds").write_text(
        f"-----BEGIN NATS USER JWT-----\n{jwt(account, user, type='user', **free)}\n------END NATS USER JWT------\n\n"
        f"-----BEGIN USER NKEY SEED-----\n{user.seed.decode()}\n------END USER NKEY SEED------\n",
        newline="\r\n",
    )
    assert "refused the credentials" in await refused(world)
    await world.start(nats_creds_file=creds)
    assert await answers(world, creds_file=str(creds))
    creds.write_text("not credentials")
    assert "credentials" in await refused(world, nats_creds_file=creds)


async def test_nats_over_a_websocket(bare, monkeypatch):
    """With no ping to carry them, writes have to go out by themselves."""
    world = bare(f'websocket {{listen: "127.0.0.1:{(port := free_port())}", no_tls: true}}')
    await world.start(nats=(url := f"ws://127.0.0.1:{port}"))
    assert await answers(world)
    monkeypatch.setattr(NatsClient, "_ping_interval", lambda _: asyncio.Event().wait())
    async with aclosing(await connect(NatsAccess((url,)))) as socket:
        assert [await socket.confirm() for _ in range(3)] == [True] * 3


async def test_nats_tls_with_a_private_ca(bare, tmp_path):
    ca, cert, key = certificates(tmp_path)
    world = bare(f'tls {{ca_file: "{ca}", cert_file: "{cert}", key_file: "{key}", verify: true}}')
    assert "certificate of NATS" in await refused(world)
    assert "AW_SERVE_NATS_CA_FILE" in await refused(world, nats_ca_file=key)
    await world.start(nats_ca_file=ca, nats_cert_file=cert, nats_key_file=key)
    (context := ssl.create_default_context(cafile=ca)).load_cert_chain(cert, key)
    assert await answers(world, tls=context)


@pytest.mark.parametrize("patience", [0.5, 10], ids=["the server hangs up first", "we do"])
async def test_nats_tls_with_the_handshake_first(bare, tmp_path, patience):
    needs_nats(2, 10, 4)
    ca, cert, key = certificates(tmp_path)
    world = bare(
        f'tls {{cert_file: "{cert}", key_file: "{key}", handshake_first: true, timeout: {patience}}}'
    )
    await world.start(nats_ca_file=ca)
    assert await answers(world, tls=ssl.create_default_context(cafile=ca))


async def test_nats_tls_fails_over_to_a_server_that_it_was_only_told_of(redis_url, tmp_path):
    ca, cert, key = certificates(tmp_path, "DNS:localhost")
    with nats_cluster(tmp_path, "--tlscert", cert, "--tlskey", key) as servers:
        first, second, _ = (f"tls://localhost:{server.port}" for server in servers.values())
        world = World(second, redis_url, tmp_path)
        try:
            replica = await world.start(nats=first, nats_ca_file=ca, jetstream="off")
            assert await answers(world, tls=ssl.create_default_context(cafile=ca))
            servers["n0"].stop()
            await until(lambda: len(replica.logged("serving")) == 2)
            assert await answers(world, tls=ssl.create_default_context(cafile=ca))
        finally:
            world.replicas[0].kill()


@pytest.mark.parametrize("more", ["", "feature_flags {js_ack_fc_v2: true}"], ids=["v1 acks", "v2 acks"])
async def test_the_documented_permissions_are_enough(documented, more):
    world = documented(more)
    packs = shutil.copytree(PACKS, world.folder / "packs")
    (packs / "lab" / "reader.yaml").write_text("llm: {provider: mock, script: [ok]}\nattachments: true")
    world.configure(packs=packs)
    replica = await world.start(nats_user="worker", nats_password="change-me")
    world = await world.open(user="caller", password="change-me")
    assert ((await world.ask("payer", pay=1.0)).code, (await world.ask(None, "x" * 900_000)).code) == (
        "ok",
        "invalid_request",
    )
    assert await answers(world, user="caller", password="change-me")
    async with world.client(user="caller", password="change-me") as client:
        large = {"media_type": "image/png", "data": bytes(2 * 10**6)}
        assert (await client.call("reader", "go", session="s", attachments=[large])).ok
        assert await client.forget("s")
    operator = {"nats_user": "operator", "nats_password": "change-me"}
    for command in ("status", "dead list", "dead retry 1"):
        assert "NATS gave no answer" not in (await world.cli(*command.split(), **operator))[1]
    async with (console := Console(world)).http:
        await console.start(**operator)
        file = {"media_type": "image/png", "data": b64encode(large["data"]).decode()}
        assert (await console.turn("reader", session="s", attachments=[file])).code == "ok"
        assert (await console.post("/v1/forget", {"session": "s"})).json["forgotten"] is True
        assert (await console.get("/v1/status")).json["nats"] == "ok"
    assert await replica.terminate() == 0
    assert [
        line["event"] for line in map(json.loads, replica.text.splitlines()) if "NATS" in line["event"]
    ] == []
    await world.nc.close()
    assert "Violation" not in next(world.folder.glob("nats-*.log")).read_text()


async def test_redis_with_a_password_and_tls(world):
    (ca, cert, key), port = certificates(world.folder), free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", "0", "--tls-port", str(port), "--save", ""]
    command += [
        "--requirepass",
        "sesame",
        "--tls-ca-cert-file",
        ca,
        "--tls-cert-file",
        cert,
        "--tls-key-file",
        key,
    ]
    with LocalServer(command, "rediss", port, world.folder) as server:
        world.configure(redis=server.url, redis_cert_file=cert, redis_key_file=key)
        assert "certificate is not trusted" in await refused(world, redis_password="sesame")
        world.configure(redis_ca_file=ca)
        said = await refused(world, redis_password="wrong")
        assert said == "aw-serve: GREENTIC_AW_REDIS_URL: Redis refused the user name or password\n"
        assert "refused the user name or password" in await refused(world)
        await world.start(redis=server.url.replace("//", "//:sesame@") + "/2")
        assert await answers(world)


async def test_a_redis_cluster_of_three_masters(world):
    with redis_cluster(world.folder) as servers:
        world.configure(redis=servers[0].url, redis_cluster="on")
        await world.start_many(2)
        for turn in "ab":
            sent = [await world.send("busy", turn, session=f"s{number}") for number in range(30)]
        assert [(await world.answer(one)).seen for one in sent] == [["a", "b"]] * 30
        for server in servers:
            async with Redis.from_url(server.url) as node:
                assert await node.dbsize() > 0

        async def both_listed():
            return len(json.loads((await world.cli("runs", "list", "--json", "--session", "s1"))[1])) == 2

        await until(both_listed)
        assert (await world.operate("forget", "s1")).output["forgotten"] is True

        servers[1].stop()
        sent = [await world.send("echo", session=f"t{number}") for number in range(30)]
        await until(lambda: any(replica.logged("the ledger is away") for replica in world.replicas))
        servers[1].start()
        assert {(await world.answer(one)).code for one in sent} == {"ok"}


async def test_sentinel_fails_over_mid_turn(world):
    with redis_sentinel(world.folder) as (master, _, sentinel):
        world.configure(redis="redis://:pw-redis@Main", redis_sentinels=f"127.0.0.1:{sentinel.port}")
        await world.start(redis_sentinel_password="pw-sentinel", lease_seconds=15)
        await world.ask("echo", "one", session="s")
        sent = await world.send("payer", "two", session="s", pay="gate")
        await world.running("pay")
        async with Redis(host="127.0.0.1", port=master.port, password="pw-redis") as old:
            await old.set("mark", 1)
            assert await old.wait(1, 10_000) == 1
        master.stop()
        world.open_gate()
        assert ((await world.answer(sent)).seen, len(world.effects("pay"))) == (["one", "two"], 1)
