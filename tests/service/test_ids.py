"""An id in a request's input is used or refused, and never ignored."""

import pytest

from tests.bridge.test_requests import read
from tests.harness import desk


@pytest.mark.parametrize(
    ("given", "session"),
    [(1, "1"), (0, "0"), (-7, "-7"), (2**70, str(2**70)), ("01", "01"), ("", "key"), (None, "key")],
)
def test_a_session_id_is_a_string_or_a_whole_number(given, session):
    request = read({"input": {"session_id": given}}, Greentic_Idempotency_Key=b"key")
    assert (request.fault, request.session_id) == ("", session)


@pytest.mark.parametrize("wrong", [4.5, 1.0, True, False, [], ["a"], {}, {"id": 1}])
@pytest.mark.parametrize("operation", ["", "aw.forget"])
def test_a_session_id_of_another_type_is_a_fault(operation, wrong):
    assert "input.session_id must be" in read({"operation": operation, "input": {"session_id": wrong}}).fault


async def test_numbered_sessions_under_one_key_are_kept_apart(world):
    desk.open_desk(world)
    await world.start()
    for number, text in ((1, "ann"), (2, "bob")):
        await world.ask("talk", text, session="shared", session_id=number)
    said = "".join((await world.ask("talk", session="1")).seen)
    assert ("ann" in said, "bob" in said) == (True, False)


async def test_a_large_attachment_reaches_a_numbered_session(world):
    desk.open_desk(world, reader=desk.agent(attachments=True))
    await world.start()
    async with world.client() as client:
        file = {"media_type": "text/plain", "data": b"x" * 2**21}
        assert (await client.call("reader", "hi", input={"session_id": 7}, attachments=[file])).ok
        assert await client.forget("7")


async def test_a_cancel_whose_run_id_is_no_runs_leaves_the_sessions_run_alone(world):
    desk.open_desk(world, clerk=desk.agent(150))
    await world.start()
    await world.ask("clerk", session="s")
    codes = [(await world.operate("cancel", "s", run_id=wrong)).code for wrong in (7, "7", {})]
    assert codes == ["not_found"] * 3
    assert (await world.operate("status", "s")).output["state"] == "parked"
