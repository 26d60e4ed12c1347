"""Webhooks and Apprise's channels."""

import json

import pytest

from aw_serve.notifications.queues import pause_after
from aw_serve.notifications.receivers import read_receivers
from aw_serve.settings import SettingsError
from tests.harness import desk
from tests.harness.support import ANN, BOB, HOOK_SECRET, Receiver, calling, notify, open_support
from tests.harness.waiting import until

HOSTILE = "<!channel> <b>[click](https://evil.example)</b>\r\nBcc: x"


@pytest.fixture
async def hook(world):
    open_support(world, odd=calling(("ship", {"to": {"street": HOSTILE}, "lines": [], "on": "2030-01-02"})))
    async with Receiver() as receiver:
        notify(world, receiver.entry())
        yield receiver


@pytest.mark.parametrize(
    "setup", [{}, {"jetstream": "off"}, {"redis": ""}], ids=["default", "core", "memory"]
)
async def test_a_webhook_is_signed_and_has_the_audit_records_fields(world, hook, setup):
    await world.start(audit_stream="", results_stream="", **setup)
    parked = await world.ask("large", session="s")
    told, run_id = await hook.hears("parked"), parked.output["run_id"]
    assert (told["run_id"], told["link"]) == (run_id, f"https://console.example/inbox/{run_id}")
    assert (told["park_id"], told["calls"][0]["args"]) == (parked.output["parked"]["id"], {"amount": 5000})
    await world.resume(parked, approve=True, **ANN)
    assert (await hook.hears("parked", 2))["approved_by"] == ["ann"]
    await world.resume(parked, approve=True, **BOB)
    assert (await hook.hears("ended"))["outcome"] == "ok"
    await world.ask("greeter", session="s")
    assert (await hook.hears("with_human"))["summary"] == "Wants a person."
    await world.act("say", "s", text=HOSTILE)
    assert (await hook.hears("said"))["text"] == HOSTILE
    assert len(hook.attempts) == len(set(hook.attempts))


async def test_a_dead_letter_is_told_of(world, hook):
    await world.start()
    await world.send("talk", tenant="acme", fields={"deadline_ms": 0})
    told = await hook.hears("dead_letter")
    assert (told["tenant"], told["reason"], told["link"]) == (
        "acme",
        "expired",
        "https://console.example/dead-letters",
    )


async def test_a_replica_that_is_killed_before_a_notification_is_taken_does_not_lose_it(world, hook):
    hook.is_slow, first = True, await world.start()
    parked = await world.ask("large")
    await until(lambda: hook.attempts)
    first.kill()
    hook.is_slow = False
    await world.start()
    assert ((await hook.hears("parked"))["run_id"], len(set(hook.attempts))) == (parked.output["run_id"], 1)


@pytest.mark.parametrize("fault", [{"status": 500}, {"status": 302}, {"is_slow": True}])
async def test_a_receiver_that_is_down_or_slow_holds_up_no_run_and_no_other_receiver(world, hook, fault):
    async with Receiver() as bad:
        vars(bad).update(fault)
        notify(world, bad.entry("ended") | {"url": f"{bad.url}/TOKEN"}, hook.entry("ended"))
        replica = await world.start()
        assert {(await world.ask("talk")).code for _ in range(20)} == {"ok"}
        await hook.hears("ended", 20)
        assert bad.taken == []
        if "status" in fault:
            await until(lambda: len(set(bad.attempts)) == 20)
            bad.status = 200
            await bad.hears("ended", 20)
            await replica.reaches('aw_notifications_total{outcome="sent"}', 40)
        assert ("TOKEN" in replica.text, HOOK_SECRET[6:] in replica.text) == (False, False)


async def test_a_channel_gets_a_line_with_none_of_the_customers_text_for_its_tenants_and_groups(world, hook):
    world.configure(CHANNEL=hook.url.replace("http", "json") + "/plain")
    async with Receiver() as finance:
        only = {"tenants": ["acme"], "groups": ["finance"]}
        notify(
            world,
            {"url_env": "CHANNEL", "events": ["parked"], "tenants": ["acme"]},
            finance.entry("parked", **only),
        )
        await world.start()
        await world.ask("large", tenant="globex")
        await world.ask("mover", tenant="acme")
        odd = await world.ask("odd", HOSTILE, tenant="acme", user_id=HOSTILE)
        link = f"https://console.example/inbox/{odd.output['run_id']}"
        assert (await hook.hears("info"))[
            "message"
        ] == f"odd needs approval to call ship (tenant acme)\n{link}"
        large = await world.ask("large", tenant="acme")
        await hook.hears("info", 2), await finance.hears("parked")
        assert (len(hook.taken), [each["run_id"] for each in finance.taken]) == (2, [large.output["run_id"]])


async def test_nothing_is_sent_of_a_run_that_has_been_forgotten(world, hook):
    hook.status = 503
    await world.start()
    await world.ask("odd", session="s")
    await until(lambda: hook.attempts)
    await world.operate("forget", "s")
    await desk.quiet(world)
    hook.status = 204

    async def nothing_is_queued():
        async with world.redis() as redis:
            return not await redis.keys(f"{world.name}:*notify*")

    await until(nothing_is_queued)
    assert "evil" not in json.dumps(hook.taken)


@pytest.mark.parametrize(("age", "pause"), [(0, 1), (60, 30), (20_000, 3600), (86_399, 3600), (86_400, None)])
def test_a_notification_is_tried_ever_less_often_for_a_day(age, pause):
    assert pause_after(age) == pause


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("url: https://a.example", "write a list"),
        ("- events: [parked]", "receiver 1: give either `url` or `url_env`"),
        ("- {url_env: UNSET}", "must name an environment variable that is set"),
        ("- {url: 'nothing://TOKEN'}", "one that Apprise knows"),
        ("- {url: 'https://a.example', event: [parked]}", "receiver 1, event: unknown key"),
        ("- {url: 'https://a.example', events: [park]}", "should be 'parked'"),
        ("- {url: 'https://a.example', secret_env: ODD}", "holds base64"),
    ],
)
def test_a_bad_file_is_refused_with_its_fault_and_no_secret(tmp_path, monkeypatch, text, fault):
    monkeypatch.setenv("ODD", "TOKEN!")
    (path := tmp_path / "notify.yaml").write_text(text)
    with pytest.raises(SettingsError, match=fault) as refused:
        read_receivers(path)
    assert "TOKEN" not in str(refused.value)
