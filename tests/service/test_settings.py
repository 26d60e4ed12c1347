import asyncio
import socket

import pytest

from aw_serve import Settings, SettingsError, serve
from tests.harness.waiting import until


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("GREENTIC_EVENTS_NATS_URL", "http://me:hunter2@x"),
        ("GREENTIC_EVENTS_NATS_URL", "nats://me:hunter2@x:port"),
        ("GREENTIC_AW_REDIS_URL", "me:hunter2@x:6379"),
        ("GREENTIC_AGENT_MANIFESTS_DIR", "/no/such/folder"),
        ("AW_SERVE_PACKS", "/no/such/folder"),
        ("AW_SERVE_SUBJECTS", "a.*"),
        ("AW_SERVE_SUBJECTS", ","),
        ("AW_SERVE_STREAM", "a.b"),
        ("AW_SERVE_HTTP", "9464"),
        ("AW_SERVE_CONCURRENCY", "0"),
        ("AW_SERVE_LEASE_SECONDS", "nan"),
        ("AW_SERVE_DEDUP", "never"),
        ("AW_SERVE_REQUIRE_WARM", "perhaps"),
        ("AW_SERVE_REDIS_PREFIX", "{a}"),
        ("AW_SERVE_REDIS_SENTINELS", "off"),
    ],
)
def test_a_bad_value_is_one_line_that_names_the_variable(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(SettingsError, match=rf"^{variable}: [^\n]+$") as error:
        Settings()
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("value", "on"), [(" No ", False), ("0", False), ("FALSE", False), ("", True), ("nope", True)]
)
def test_jetstream_is_off_only_for_four_words(monkeypatch, value, on):
    monkeypatch.setenv("GREENTIC_AW_JETSTREAM", value)
    assert Settings().jetstream is on


def test_keywords_override_the_environment(monkeypatch):
    monkeypatch.setenv("GREENTIC_EVENTS_NATS_URL", "nats://me:hunter2@a")
    assert "hunter2" not in repr(Settings())
    assert Settings(nats_url="b, c").nats_url.get_secret_value() == "nats://b,nats://c"


async def test_a_replica_that_cannot_start_says_why_in_one_line(world):
    assert await world.cli(nats="") == (
        1,
        "aw-serve: GREENTIC_EVENTS_NATS_URL: set it, for example to nats://127.0.0.1:4222,"
        " or paste the line that `aw-serve dev` prints\n",
    )
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, said = await world.cli(http=f"127.0.0.1:{taken.getsockname()[1]}")
    assert (code, said.startswith("aw-serve: AW_SERVE_HTTP: can't listen"), said.count("\n")) == (1, True, 1)


async def test_a_taken_default_port_is_only_a_warning(world):
    first, second = world.spawn(http=""), world.spawn(http="")
    await until(lambda: first.logged("serving") and second.logged("serving"))
    assert "the default port is taken" in first.text + second.text


async def test_serve_can_be_called_as_a_library(world):
    stop = asyncio.Event()
    settings = Settings(
        nats_url=world.nats_url, subjects=[world.root], stream=world.stream, http="off", reply="Hi."
    )
    serving = asyncio.create_task(serve(settings, stop=stop))
    async with world.client() as client:
        assert (await client.call("greeter", "hello")).reply == "Hi."
    stop.set()
    assert await serving is None
