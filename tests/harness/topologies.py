"""Clusters and certificates, all on loopback."""

import subprocess
import time
from contextlib import ExitStack, contextmanager

from redis import Redis

from aw_serve.local_servers import LocalServer, free_port, nats_server, redis_server


def wait_for(condition, seconds=40):
    give_up_at = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < give_up_at
        time.sleep(0.05)


@contextmanager
def redis_cluster(folder):
    with ExitStack() as stack:
        buses = [free_port() for _ in range(3)]
        servers = [
            stack.enter_context(redis_server(folder, "--cluster-enabled", "yes", "--cluster-port", str(bus)))
            for bus in buses
        ]
        nodes = [stack.enter_context(Redis(port=server.port, host="127.0.0.1")) for server in servers]
        for node, slots in zip(nodes, ((0, 5460), (5461, 10922), (10923, 16383)), strict=True):
            node.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
            node.execute_command("CLUSTER", "MEET", "127.0.0.1", servers[0].port, buses[0])
        wait_for(lambda: all(node.execute_command("CLUSTER INFO")["cluster_state"] == "ok" for node in nodes))
        yield servers


@contextmanager
def redis_sentinel(folder):
    """A master, its replica, and a sentinel that knows them as `Main`."""
    options = ("--requirepass", "pw-redis", "--masterauth", "pw-redis", "--repl-diskless-sync-delay", "0")
    with (
        redis_server(folder, *options) as master,
        redis_server(folder, *options, "--replicaof", "127.0.0.1", str(master.port)) as replica,
    ):
        with Redis("127.0.0.1", replica.port, password="pw-redis") as probe:
            wait_for(lambda: probe.info()["master_link_status"] == "up")
        port, config = free_port(), folder / "sentinel.conf"
        config.write_text(
            f"bind 127.0.0.1\nport {port}\nrequirepass pw-sentinel\n"
            f"sentinel monitor Main 127.0.0.1 {master.port} 1\nsentinel auth-pass Main pw-redis\n"
            "sentinel down-after-milliseconds Main 1000\nsentinel failover-timeout Main 3000\n"
        )
        with (
            LocalServer(["redis-server", str(config), "--sentinel"], "redis", port, folder) as sentinel,
            Redis("127.0.0.1", port, password="pw-sentinel") as probe,
        ):
            wait_for(
                lambda: any(found["master-link-status"] == "ok" for found in probe.sentinel_slaves("Main"))
            )
            yield master, replica, sentinel


@contextmanager
def nats_cluster(folder):
    routes = [f"nats://127.0.0.1:{free_port()}" for _ in range(3)]
    with ExitStack() as stack:
        shared = ("--cluster_name", "test", "--routes", ",".join(routes))
        yield {
            f"n{number}": stack.enter_context(
                nats_server(folder, "--name", f"n{number}", "--cluster", route, *shared)
            )
            for number, route in enumerate(routes)
        }


def certificates(folder):
    """A private CA, and a certificate from it that serves both ends: ca.pem, cert.pem and key.pem."""
    new = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2"]
    authority = [
        "-subj",
        "/CN=test CA",
        "-addext",
        "keyUsage=keyCertSign",
        "-keyout",
        "ca.key",
        "-out",
        "ca.pem",
    ]
    leaf = [
        "-subj",
        "/CN=test",
        "-CA",
        "ca.pem",
        "-CAkey",
        "ca.key",
        "-keyout",
        "key.pem",
        "-out",
        "cert.pem",
    ]
    leaf += ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    for arguments in (authority, leaf):
        subprocess.run(new + arguments, cwd=folder, check=True, capture_output=True)
    return [str(folder / name) for name in ("ca.pem", "cert.pem", "key.pem")]
