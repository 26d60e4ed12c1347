"""A message beside a run that waits for approval leaves it waiting, unless the model withdraws it."""

import pytest

from aw_mock import ScriptedModel
from aw_runtime import InvalidResume, ModelError, tool
from tests.runtime.kit import Chat, Spy, call, calls, refund

WITHDRAW = calls(call("withdraw_request"))


class ByMessage(Spy):
    """Has a script for each of the user's messages."""

    def __init__(self, **scripts):
        super().__init__(["unused"])
        self._scripts = scripts

    async def complete(self, request, on_text):
        self.requests.append(request)
        said = next(message.content for message in reversed(request.messages) if message.role == "user")
        if self._scripts[said][request.step] is ModelError:
            raise ModelError("down", retryable=True)
        return await ScriptedModel(self._scripts[said][request.step : request.step + 1]).complete(
            request, on_text
        )


def desk(then="", withdraw=(WITHDRAW, "Withdrawn."), tools=(refund,)):
    pays = [calls(call("refund", amount=5 if then else 150, then=then)), "Paid."]
    model = ByMessage(refund=pays, thanks=["You're welcome."], withdraw=withdraw)
    return Chat(
        model,
        tools,
        limits={"llm_retry_attempts": 1},
        **({"on_text_while_parked": "side_turn"} if then else {}),
    )


async def test_thanks_leaves_the_refund_waiting():
    chat = desk()
    parked = await chat.send("refund")
    thanked = await chat.send("thanks")
    assert (thanked.response, thanked.cancelled_run) == ("You're welcome.", None)
    assert ((await chat.resume(parked.parked["id"], approve=True)).response, chat.refunds) == ("Paid.", [150])


@pytest.mark.parametrize(("last", "stop_reason"), [("Withdrawn.", "end_turn"), (ModelError, "error")])
async def test_a_withdrawal_ends_the_parked_run_however_its_own_turn_ends(last, stop_reason):
    chat = desk(withdraw=[WITHDRAW, last])
    parked = await chat.send("refund")
    result = await chat.send("withdraw")
    assert (result.stop_reason, result.cancelled_run) == (stop_reason, parked.run_id)
    with pytest.raises(InvalidResume):
        await chat.resume(parked.parked["id"], approve=True)
    assert (await chat.send("thanks")).cancelled_run is None
    assert ("It is cancelled" in chat.model.shown()[-2][1], chat.refunds) == (True, [])


async def test_only_a_side_turn_has_withdraw_request():
    chat = desk()
    result = await chat.send("withdraw")
    assert (result.cancelled_run, "no such tool" in chat.results[0]) == (None, True)


async def test_a_write_in_doubt_cant_be_withdrawn():
    chat = desk(then="raise")
    parked = await chat.send("refund")
    assert (await chat.send("withdraw")).cancelled_run is None
    assert (await chat.resume(parked.parked["id"], resolve={"result": 1})).response == "Paid."


async def test_an_agents_own_withdraw_request_tool_wins():
    @tool(effect="read")
    def withdraw_request():
        return "Ask at the counter."

    chat = desk(tools=[refund, withdraw_request])
    await chat.send("refund")
    assert ((await chat.send("withdraw")).cancelled_run, chat.results) == (None, ["Ask at the counter."])
