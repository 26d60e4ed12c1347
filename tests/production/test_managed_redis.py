"""Redis as providers run it: with no WAIT, with nodes named by address, and with passwords that expire."""

import json
from contextlib import aclosing, contextmanager
from urllib.parse import urlencode

import pytest
from redis import Redis

from aw_ledger.errors import LedgerRefused
from aw_serve.local_servers import LocalServer, free_port, redis_server
from aw_serve.settings import Settings, SettingsError
from aw_serve.wiring import open_ledger
from tests.harness.console import Console
from tests.harness.topologies import certificates, redis_cluster, redis_pair, redis_sentinel
from tests.harness.waiting import until

WHAT_TO_SET = "AW_SERVE_REDIS_MIN_REPLICAS=0"
NO_WAIT = ("--rename-command", "WAIT", "")


def ledger(url, **settings):
    return aclosing(open_ledger(Settings(redis_url=url, **settings)))


@pytest.mark.parametrize("cluster", [True, False], ids=["a cluster", "one address, with a replica required"])
async def test_with_no_wait_writes_are_held_until_the_setting_allows_them(world, cluster):
    denied = ("--user", "default", "on", "nopass", "~*", "+@all", "-wait")
    with redis_cluster(world.folder, *NO_WAIT) if cluster else redis_server(world.folder, *denied) as servers:
        world.configure(redis=(servers[0] if cluster else servers).url, redis_cluster=cluster)
        world.configure(redis_min_replicas="" if cluster else 1, drain_seconds=0)
        replica = world.spawn()
        await until(lambda: WHAT_TO_SET in replica.text)
        await replica.says(WHAT_TO_SET)
        code, said = await world.cli("status")
        assert (code, WHAT_TO_SET in said) == (1, True)
        sent = await world.send("payer")
        await until(lambda: replica.logged("the ledger is away"))
        assert world.effects("pay") == []
        replica.kill()
        replica = await world.start(redis_min_replicas=0)
        assert (await world.ask("payer")).code == "ok"
        await world.answer(sent)
        assert WHAT_TO_SET not in replica.text


async def test_one_address_with_no_wait_serves_with_a_warning(world):
    with (
        redis_pair(world.folder) as (master, _),
        Redis("127.0.0.1", master.port, password="pw-redis") as admin,
    ):
        admin.execute_command("ACL", "SETUSER", "default", "-wait")
        world.configure(redis=master.url, redis_password="pw-redis")
        assert WHAT_TO_SET in (await world.start()).text
        code, said = await world.cli("status")
        assert (code, WHAT_TO_SET in said) == (0, True)
        assert (await world.ask("payer")).code == "ok"
        async with ledger(master.url, redis_password="pw-redis") as ours:
            await ours.health.ping()
            assert ours._scripts.link.healthy_for("") > 60, "a refused WAIT is no outage"


async def test_the_warning_is_logged_though_redis_comes_up_late(world):
    server = redis_server(world.folder, *NO_WAIT)
    replica = world.spawn(redis=server.url)
    await until(lambda: replica.logged("waiting for Redis"))
    with server:
        await until(lambda: WHAT_TO_SET in replica.text)


def serving_tls(port, files):
    ca, cert, key = files
    return ["--tls-port", str(port), "--tls-ca-cert-file", ca, "--tls-cert-file", cert, "--tls-key-file", key]


def tls_query(files, **more):
    return "?" + urlencode(
        dict(zip(("ssl_ca_certs", "ssl_certfile", "ssl_keyfile"), files, strict=True)) | more
    )


@contextmanager
def tls_server(folder, files):
    command = ["redis-server", "--bind", "127.0.0.1", "--port", "0", "--save", ""]
    with LocalServer(command + serving_tls(port := free_port(), files), "rediss", port, folder) as server:
        yield server


@contextmanager
def tls_sentinel(folder, files, master):
    (config := folder / "sentinel.conf").write_text(
        f"bind 127.0.0.1\nport 0\ntls-replication yes\nsentinel monitor Main 127.0.0.1 {master.port} 1\n"
    )
    command = ["redis-server", str(config), "--sentinel", *serving_tls(port := free_port(), files)]
    with LocalServer(command, "rediss", port, folder) as sentinel:
        yield sentinel


def reissue(node, folder, names):
    """Have the node present a certificate from the same CA, for those names."""
    _, cert, key = certificates(folder, names, new_ca=False)
    node.execute_command("CONFIG", "SET", "tls-cert-file", cert, "tls-key-file", key)


async def test_a_clusters_nodes_are_verified_by_the_urls_name_or_their_own_address(tmp_path):
    files, ports = certificates(tmp_path, "DNS:localhost,IP:127.0.0.1"), []

    def with_tls():
        ports.append(free_port())
        return *serving_tls(ports[-1], files), "--tls-cluster", "yes"

    with redis_cluster(tmp_path, each=with_tls) as servers, Redis("127.0.0.1", servers[2].port) as last:

        async def check():
            async with ledger(f"rediss://localhost:{ports[0]}{tls_query(files)}", redis_cluster=True) as ours:
                await ours.health.ping()

        for names in ("DNS:localhost", "IP:127.0.0.1"):
            reissue(last, tmp_path, names)
            await check()
        reissue(last, tmp_path, "DNS:other.invalid")
        with pytest.raises(LedgerRefused, match="not trusted"):
            await check()


@pytest.mark.parametrize("sentinel", [False, True], ids=["one address", "sentinel"])
async def test_the_urls_tls_options_are_used(tmp_path, sentinel):
    """The sentinel names its master by an address that the certificate lacks."""
    files = certificates(tmp_path, "DNS:localhost")
    (elsewhere := tmp_path / "other").mkdir()
    other_ca = certificates(elsewhere)[0]
    with tls_server(tmp_path, files) as master, tls_sentinel(tmp_path, files, master) as watcher:
        url = "rediss://Main" if sentinel else f"rediss://localhost:{master.port}"

        async def ping(settings, **options):
            settings |= {"redis_sentinels": f"localhost:{watcher.port}"} if sentinel else {}
            async with ledger(url + tls_query(files, **options), **settings) as ours:
                await ours.health.ping()

        await ping({})
        await ping({"redis_ca_file": files[0]}, ssl_ca_certs=other_ca)
        await ping({}, ssl_ca_certs=other_ca, ssl_cert_reqs="none")
        with pytest.raises(LedgerRefused, match="not trusted"):
            await ping({}, ssl_ca_certs=other_ca)


@pytest.mark.parametrize("topology", [{}, {"redis_cluster": True}, {"redis_sentinels": "127.0.0.1:1"}])
@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("rediss://127.0.0.1:1?ssl_ca_cert=hunter2", "there is no option ssl_ca_cert$"),
        ("redis://127.0.0.1:1?db=1&timeout=5", "there is no option timeout$"),
        ("redis://127.0.0.1:1?ssl_ca_certs=hunter2", "rediss://, as ssl_ca_certs is set"),
        ("rediss://127.0.0.1:1?ssl_ca_certs=/absent&ssl_password=hunter2", "ssl_ca_certs"),
        ("rediss://127.0.0.1:1?ssl_cert_reqs=perhaps", "ssl_cert_reqs"),
        ("rediss://127.0.0.1:1?ssl_ciphers=none", "ssl_ciphers"),
    ],
)
async def test_a_bad_option_is_refused_by_name(topology, url, said):
    with pytest.raises(SettingsError, match=f"^GREENTIC_AW_REDIS_URL: .*{said}") as raised:
        ledger(url, **topology)
    assert "hunter2" not in str(raised.value)


async def test_each_new_connection_reads_the_password_file(world):
    user = ("--user", "me", "on", ">first-secret", "~*", "+@all")
    with redis_server(world.folder, *user) as server, Redis("127.0.0.1", server.port) as admin:
        (file := world.folder / "password").write_text("first-secret\n")
        world.configure(redis=server.url.replace("//", "//me:stale@"), redis_password_file=file)
        async with (console := Console(world)).http:
            replica = await world.start()
            await console.start()
            assert (await console.turn("payer")).code == "ok"
            admin.execute_command("ACL", "SETUSER", "me", "resetpass", ">second-secret")
            admin.execute_command("CLIENT", "KILL", "USER", "me")
            await replica.says("refused the user name or password")
            file.unlink()
            await replica.says(f"can't read a password from {file}")
            file.write_text("second-secret\r\n")
            await replica.ready()
            assert (await console.turn("payer")).code == "ok"
            assert (await console.get("/v1/status")).json["redis"] == "ok"
        assert json.loads((await world.cli("status", "--json"))[1])["redis"] == "ok"
        assert "-secret" not in replica.text + world.consoles[0].text


async def test_sentinels_and_their_master_each_have_a_password_file(tmp_path):
    with redis_sentinel(tmp_path) as (*_, sentinel):
        files = {
            "redis_password_file": tmp_path / "pw-redis",
            "redis_sentinel_password_file": tmp_path / "pw-sentinel",
        }
        for file in files.values():
            file.write_text(file.name)
        async with ledger("redis://Main", redis_sentinels=f"127.0.0.1:{sentinel.port}", **files) as ours:
            await ours.health.ping()


async def test_an_empty_password_file_is_no_password(world):
    (empty := world.folder / "password").touch()
    await world.start(redis_password_file=empty)
    assert (await world.ask("echo")).code == "ok"
