import pytest

from aw_serve.local_servers import nats_server, redis_server
from tests.greentic.programs import Runner
from tests.harness.world import World


@pytest.fixture
async def world(tmp_path):
    """On servers of its own, since Greentic's subjects and stream can't be renamed."""
    with nats_server(tmp_path) as nats, redis_server(tmp_path) as redis:
        world = World(nats.url, redis.url, tmp_path)
        world.root, world.stream = "greentic.agentic", "greentic-agentic"
        del world.env["AW_SERVE_SUBJECTS"], world.env["AW_SERVE_STREAM"]
        yield await world.open()
        await world.close()


@pytest.fixture
async def runner(world):
    yield (runner := Runner(world))
    await runner.close()
