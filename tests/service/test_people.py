"""Approval by groups and by two people, `check`, and a person who takes a conversation over."""

import pytest

from tests.harness import desk
from tests.harness.shop import Shop, asked
from tests.harness.support import ANN, BOB, SAM, open_support, paying
from tests.harness.waiting import until
from tests.harness.world import EACH_SETUP


@pytest.fixture(autouse=True)
def support(world):
    open_support(world, waiter=paying(5000, on_park="wait"), brief=paying(5000, park_timeout=600))


async def audit(world, *kinds):
    await desk.quiet(world)
    records = [record for record in await desk.audit(world) if record["kind"] in kinds]
    return sorted(records, key=lambda record: record["at"])  # A killed replica's records may be stored late.


async def test_a_replica_that_is_killed_between_two_approvals_loses_neither(world):
    first = await world.start()
    parked = await world.ask("brief", session="s", user_id="cy")
    again = await world.resume(parked, approve=True, **ANN)
    assert (again.code, again.output["parked"]["approved_by"]) == ("approval_required", ["ann"])
    assert again.output["parked"]["expires_at"] == parked.output["parked"]["expires_at"]
    first.kill()
    await world.start()
    for who, why in [
        (ANN, "already"),
        (SAM, "member of finance"),
        (ANN | {"by": "cy"}, "You made this request"),
    ]:
        refused = await world.resume(parked, approve=True, **who)
        assert (refused.code, why in refused.body["error"]["message"]) == ("invalid_resume", True)
    assert (world.effects("payout"), (await world.resume(parked, approve=True, **BOB)).code) == ([], "ok")
    *decisions, write = await audit(world, "resumed", "write")
    assert [(each["by"], each["groups"]) for each in decisions] == [
        ("ann", ["finance"]),
        ("bob", ["finance"]),
    ]
    assert (write["approved_by"], len(world.effects("payout"))) == (["ann", "bob"], 1)


@EACH_SETUP
async def test_a_duplicate_is_no_second_approval_and_a_requester_that_waits_hears_only_the_end(world, setup):
    world.configure(**setup, **({"results_stream": "", "audit_stream": ""} if setup else {}))
    await world.start()
    request = await world.send("waiter", session="s")

    async def park():
        return (await world.operate("status", "s")).output["parked"]

    park = await until(park)
    for _ in range(2):
        assert (await desk.decide(world, park, approve=True, id="ann's", **ANN)).code == "approval_required"
    assert (world.answers_to(request), world.effects("payout")) == ([], [])
    await desk.decide(world, park, approve=True, **BOB)
    assert ((await world.answer(request)).code, len(world.effects("payout"))) == ("ok", 1)


async def test_the_command_line_says_who_has_to_approve_and_takes_a_group(world):
    await world.start()
    run_id = (await world.ask("large")).output["run_id"]
    resume = ("runs", "resume", run_id, "--approve", "--by")
    assert "Only a member of finance" in (await world.cli(*resume, "sam"))[1]
    assert "Approved so far by ann" in (await world.cli(*resume, "ann", "--group", "finance"))[1]
    assert ((await world.cli(*resume, "bob", "--group", "finance"))[0], len(world.effects("payout"))) == (
        0,
        1,
    )


@pytest.mark.parametrize(("blind", "code"), [(False, "ok"), (True, "needs_reconciliation")])
async def test_a_check_settles_the_write_that_a_crash_left_in_doubt(world, blind, code):
    await world.start()
    request = await world.send("small", payout="gate", blind=blind)
    (await world.running("payout")).kill()
    await world.start()
    answer, (write,) = await world.answer(request), await audit(world, "write")
    assert (answer.code, len(world.effects("payout")), write.get("by_check", False)) == (code, 1, not blind)
    told = answer.output["parked"]["check"] if blind else answer.output["trail"][1]["result"]
    assert told == ("The tool's check found nothing." if blind else {"paid": 50})
    assert "check" in (await world.cli("runs", "show", answer.output["run_id"]))[1]
    assert (await world.cli("runs", "replay", answer.output["run_id"]))[0] == 0


@EACH_SETUP
async def test_a_person_has_the_conversation_until_they_hand_it_back(world, setup):
    world.configure(**setup, **({"results_stream": "", "audit_stream": ""} if setup else {}))
    await world.start()
    assert (await world.ask("greeter", "A person!", session="s")).output["terminated_by"] == "with_human"
    stored = await world.ask("small", "Hello?", session="s")
    assert (stored.code, stored.output["reply"], stored.output["terminated_by"]) == ("ok", "", "with_human")
    assert ((await world.operate("status", "s")).output["with_human"], world.effects()) == (True, [])
    for _ in range(2):
        assert (await world.act("say", "s", text="Sam here.", id="once")).output["reply"] == "Sam here."
    await world.act("hand_back", "s")
    assert (await world.act("say", "s", text="And another thing.")).code == "invalid_request"
    seen = (await world.ask("talk", "Thanks", session="s")).seen
    assert [seen.count(line) for line in ("user: Hello?", "assistant: Sam here.")] == [1, 1]


async def test_what_a_person_does_outlasts_a_crash_and_reaches_the_streams(world):
    first = await world.start()
    await world.ask("talk", session="s", user_id="cy")
    await world.act("take_over", "s")
    first.kill()
    await world.start()
    assert (await world.ask("talk", session="s")).output["terminated_by"] == "with_human"
    assert (await world.ask("talk", session="s", tenant="globex")).output["terminated_by"] == "final_reply"
    assert (await world.act("hand_back", "s", tenant="globex")).code == "invalid_request"
    await world.act("say", "s", text="PRIVATE")
    await world.act("hand_back", "s")
    records = await audit(world, "with_human", "said", "handed_back")
    assert [(each["kind"], each["by"]) for each in records] == [
        (kind, "sam") for kind in ("with_human", "said", "handed_back")
    ]

    async def results():
        return str([each.data for each in await desk.stored(world, "results")])

    assert "PRIVATE" in await results()
    await world.operate("forget", "another", user_id="cy")
    assert ("PRIVATE" in await results(), "PRIVATE" in await world.stored_text()) == (False, False)


async def test_a_takeover_waits_for_the_turn_at_work_and_leaves_its_park_open(world):
    await world.start()
    request = await world.send("medium", session="s", model="gate")
    await world.running("model")
    taking = await world.send("any", session="s", fields={"operation": "aw.take_over"}, by="sam")
    world.open_gate()
    parked, _ = await world.answer(request), await world.answer(taking)
    assert (await world.ask("talk", "Any news?", session="s")).output["terminated_by"] == "with_human"
    assert ((await world.resume(parked, approve=True, **ANN)).code, len(world.effects("payout"))) == ("ok", 1)
    assert (await world.ask("talk", session="s")).output["terminated_by"] == "with_human"
    assert (await world.act("hand_back", "s")).code == "ok"


@pytest.mark.parametrize("given", [{"by": None, "text": "Hi."}, {"by": " ", "text": "Hi."}, {}, {"text": 7}])
async def test_a_say_needs_a_name_and_text(world, given):
    await world.start()
    await world.act("take_over", "s")
    assert (await world.act("say", "s", **given)).code == "invalid_request"


async def test_the_record_keeps_who_has_a_conversation_when_redis_is_lost(world, database_url):
    shop = Shop(world, database_url)
    open_support(world)
    await world.start()
    await world.ask("talk", "one", session="s")
    for command in (["take-over", "s"], ["say", "s", "Sam here."]):
        assert (await world.cli(*command, "--by", "sam"))[0] == 0
    await shop.flush()
    assert (await world.ask("talk", "two", session="s")).output["terminated_by"] == "with_human"
    assert "Sam here." in (await world.cli("history", "s"))[1]
    await world.cli("hand-back", "s")
    assert {"one", "two", "three"} <= {*asked(await world.ask("talk", "three", session="s"))}


async def test_forgetting_one_user_of_a_shared_session_does_not_change_who_has_it(world):
    await world.start()
    for user in ("al", "bo"):
        await world.ask("talk", session="s", user_id=user)
    await world.act("take_over", "s")
    await world.operate("forget", "another", user_id="bo")
    for user in ("al", "di"):
        assert (await world.ask("talk", session="s", user_id=user)).output["terminated_by"] == "with_human"
    await world.act("hand_back", "s")
    await world.operate("forget", "another", user_id="di")
    assert (await world.ask("talk", session="s", user_id="al")).output["terminated_by"] == "final_reply"


async def test_a_forget_takes_its_session_from_the_queue_and_a_mistyped_one_is_not_taken_over(world):
    await world.start()
    await world.ask("greeter", session="s", user_id="cy")
    await world.operate("forget", "another", user_id="cy")
    assert "has no turns" in (await world.cli("take-over", "typo"))[1]
    async with world.redis() as redis:
        assert not await redis.exists(f"{world.name}:with_human")


async def test_nobody_is_promised_a_person_while_redis_is_away(own_world):
    open_support(own_world)
    await own_world.start(on_ledger_error="proceed")
    own_world.redis_server.stop()
    output = (await own_world.ask("greeter")).output
    assert (output["terminated_by"], output["trail"][1]["kind"]) == ("final_reply", "tool_call_blocked")
