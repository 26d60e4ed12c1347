"""Clusters and certificates, all on loopback."""

import re
import subprocess
import time
from contextlib import ExitStack, contextmanager

import pytest
from redis import Redis

from aw_serve.local_servers import LocalServer, find_program, free_port, nats_server, redis_server


def needs_nats(*version):
    said = subprocess.check_output([find_program("nats-server"), "--version"], text=True)
    if tuple(map(int, re.findall(r"\d+", said)[:3])) < version:
        pytest.skip(f"needs nats-server {'.'.join(map(str, version))}")


def wait_for(condition, seconds=40):
    give_up_at = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < give_up_at
        time.sleep(0.05)


@contextmanager
def redis_cluster(folder, *options, spare=False, each=lambda: ()):
    """Three masters and, if `spare`, a fourth server that is the first one's replica. `each` gives a node's options."""
    with ExitStack() as stack:
        buses = [free_port() for _ in range(3 + spare)]
        options = ("--cluster-enabled", "yes", "--repl-diskless-sync-delay", "0", *options)
        servers = [
            stack.enter_context(redis_server(folder, *options, *each(), "--cluster-port", str(bus)))
            for bus in buses
        ]
        nodes = [stack.enter_context(Redis(port=server.port, host="127.0.0.1")) for server in servers]
        for node, slots in zip(nodes, ((0, 5460), (5461, 10922), (10923, 16383)), strict=False):
            node.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
        for node in nodes:
            node.execute_command("CLUSTER", "MEET", "127.0.0.1", servers[0].port, buses[0])
        wait_for(lambda: all(node.execute_command("CLUSTER INFO")["cluster_state"] == "ok" for node in nodes))
        if spare:
            nodes[3].execute_command("CLUSTER", "REPLICATE", nodes[0].execute_command("CLUSTER", "MYID"))
            wait_for(lambda: nodes[3].info().get("master_link_status") == "up")
            wait_for(
                lambda: all(
                    str(servers[3].port) in str(node.execute_command("CLUSTER", "SLOTS"))
                    or not nodes[0].set("b", 1)
                    for node in nodes
                )
            )
        yield servers


@contextmanager
def redis_pair(folder, replicas=1):
    """A master, then its replicas."""
    options = ("--requirepass", "pw-redis", "--masterauth", "pw-redis", "--repl-diskless-sync-delay", "0")
    with ExitStack() as stack:
        servers = [stack.enter_context(redis_server(folder, *options))]
        for _ in range(replicas):
            servers.append(
                stack.enter_context(
                    redis_server(folder, *options, "--replicaof", "127.0.0.1", str(servers[0].port))
                )
            )
        with Redis("127.0.0.1", servers[0].port, password="pw-redis") as probe:
            wait_for(lambda: probe.set("mark", 1) and probe.wait(replicas, 100) == replicas)
        yield servers


@contextmanager
def redis_sentinel(folder, replicas=1):
    """A master, its replicas, and a sentinel that knows them as `Main`."""
    with redis_pair(folder, replicas) as servers:
        port, config = free_port(), folder / "sentinel.conf"
        config.write_text(
            f"bind 127.0.0.1\nport {port}\nrequirepass pw-sentinel\n"
            f"sentinel monitor Main 127.0.0.1 {servers[0].port} 1\nsentinel auth-pass Main pw-redis\n"
            "sentinel down-after-milliseconds Main 1000\nsentinel failover-timeout Main 3000\n"
        )
        with (
            LocalServer(["redis-server", str(config), "--sentinel"], "redis", port, folder) as sentinel,
            Redis("127.0.0.1", port, password="pw-sentinel") as probe,
        ):
            wait_for(
                lambda: (
                    [found["master-link-status"] for found in probe.sentinel_slaves("Main")]
                    == ["ok"] * replicas
                )
            )
            yield *servers, sentinel


@contextmanager
def nats_cluster(folder, *options):
    routes = [f"nats://127.0.0.1:{free_port()}" for _ in range(3)]
    with ExitStack() as stack:
        shared = ("--cluster_name", "test", "--routes", ",".join(routes), *options)
        yield {
            f"n{number}": stack.enter_context(
                nats_server(folder, "--name", f"n{number}", "--cluster", route, *shared)
            )
            for number, route in enumerate(routes)
        }


def certificates(folder, names="IP:127.0.0.1", new_ca=True):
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
    leaf += ["-addext", f"subjectAltName={names}", "-addext", "basicConstraints=CA:FALSE"]
    for arguments in (authority, leaf) if new_ca else (leaf,):
        subprocess.run(new + arguments, cwd=folder, check=True, capture_output=True)
    return [str(folder / name) for name in ("ca.pem", "cert.pem", "key.pem")]
