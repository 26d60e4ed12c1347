import gc
import os
from contextlib import contextmanager
from functools import cache

import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from aw_serve.local_servers import nats_server, redis_server
from tests.harness.databases import new_database, postgres_server
from tests.harness.world import World

# No test may reach a real provider, or take its settings from the machine.
for name in [
    name for name in os.environ if name.startswith(("AW_SERVE_", "GREENTIC_", "OPENAI_", "ANTHROPIC_"))
]:
    del os.environ[name]

USERS = """
no_auth_user: admin
authorization {users: [
  {user: admin, password: pw}
  {user: worker, password: pw, permissions: {publish: {deny: ["$JS.API.CONSUMER.DURABLE.CREATE.>"]}}}
  {user: keeper, password: pw, permissions: {publish: {deny: ["$JS.API.CONSUMER.DELETE.>"]}}}
  {user: blind, password: pw, permissions: {publish: {deny: ["$JS.API.STREAM.MSG.GET.>"]}}}
  {user: mute, password: pw, permissions: {publish: {deny: ["$JS.ACK.>"]}}}
]}
"""


def pytest_runtest_setup():
    """Keep earlier objects out of garbage collections, which would otherwise pause a test for seconds."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def anyio_backend():
    return "asyncio"


@cache
def docker_answers():
    from testcontainers.core.docker_client import DockerClient

    try:
        return DockerClient(timeout=2).client.ping()
    except Exception:
        return False


@contextmanager
def in_container(container, scheme, port):
    container.ports = {port: ("127.0.0.1", None)}
    with container:
        yield f"{scheme}://127.0.0.1:{container.get_exposed_port(port)}"


@pytest.fixture(scope="session")
def nats_url(tmp_path_factory):
    if docker_answers():
        from testcontainers.community.nats import NatsContainer

        with in_container(NatsContainer("nats:2", jetstream=True), "nats", 4222) as url:
            yield url
    else:
        with nats_server(tmp_path_factory.mktemp("nats")) as server:
            yield server.url


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory):
    if docker_answers():
        from testcontainers.community.redis import RedisContainer

        with in_container(RedisContainer("redis:7"), "redis", 6379) as url:
            yield url
    else:
        with redis_server(tmp_path_factory.mktemp("redis")) as server:
            yield server.url


@pytest.fixture(scope="session")
def postgres_url():
    if docker_answers():
        from testcontainers.community.postgres import PostgresContainer

        container = PostgresContainer("postgres:17", username="aw", password="aw", dbname="postgres")
        with in_container(container, "postgresql", 5432) as url:
            yield url.replace("//", "//aw:aw@") + "/postgres"
    else:
        with postgres_server() as server:
            yield server.admin_url


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    """An empty database."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/record.db"
    return new_database(request.getfixturevalue("postgres_url"))


@pytest.fixture
async def world(nats_url, redis_url, tmp_path):
    world = await World(nats_url, redis_url, tmp_path).open()
    yield world
    await world.close()


@pytest.fixture
async def own_world(tmp_path):
    """A world with servers of its own, which the test may stop and start."""
    durable = ("--appendonly", "yes", "--appendfsync", "always")
    with nats_server(tmp_path) as nats, redis_server(tmp_path, *durable) as redis:
        world = await World(nats.url, redis.url, tmp_path).open()
        world.nats_server, world.redis_server = nats, redis
        yield world
        await world.close()


@pytest.fixture
async def strict_world(tmp_path):
    """A world whose NATS has users that each lack one permission."""
    (config := tmp_path / "nats.conf").write_text(USERS)
    with nats_server(tmp_path, "-c", str(config)) as nats, redis_server(tmp_path) as redis:
        world = await World(nats.url, redis.url, tmp_path).open()
        yield world
        await world.close()


@pytest.fixture
async def spans_of():
    """Turns a world's tracing on, and gives the list in which its spans arrive."""
    spans = []

    async def collect(request):
        for resource in ExportTraceServiceRequest.FromString(await request.read()).resource_spans:
            spans.extend(span for scope in resource.scope_spans for span in scope.spans)
        return web.Response()

    (app := web.Application()).router.add_post("/v1/traces", collect)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()

    def spans_of(world):
        world.configure(
            tracing="on", OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{runner.addresses[0][1]}"
        )
        return spans

    yield spans_of
    await runner.cleanup()
