import re
from pathlib import Path

import pytest

from aw_serve.local_servers import nats_server
from tests.harness.topologies import needs_nats
from tests.harness.world import World


@pytest.fixture
def bare(redis_url, tmp_path):
    """Makes a world with no caller of its own on a NATS server with the given configuration."""
    servers = []

    def bare(config):
        (tmp_path / "nats.conf").write_text(config)
        servers.append(nats_server(tmp_path, "-c", str(tmp_path / "nats.conf")))
        servers[0].start()
        servers.append(World(servers[0].url, redis_url, tmp_path))
        servers[1].nats_server = servers[0]
        return servers[1]

    yield bare
    if servers:
        for replica in servers[1].replicas + servers[1].consoles:
            replica.kill()
            print(replica.text)
        servers[0].stop()


@pytest.fixture
def documented(bare):
    """Makes such a world with the permissions in the docs, and with the default subjects and streams."""

    def documented(more):
        if more:
            needs_nats(2, 14)
        page = (Path(__file__).parents[2] / "docs/reference/permissions.md").read_text()
        world = bare(re.search(r"```hcl\n(.*?)```", page, re.DOTALL)[1] + more)
        world.root = "greentic.agentic"
        world.configure(subjects="", stream="", results_stream="outcomes", audit_stream="audit")
        return world

    return documented
