"""Idempotency keys."""

from aw_runtime import ToolContext, tool
from aw_runtime.core.events import Started
from aw_runtime.core.spec import AgentSpec
from aw_runtime.engine.recorder import open_run
from aw_runtime.engine.resources import Resources, Toolkit
from aw_runtime.engine.turn import Turn
from aw_runtime.session import Journal
from tests.runtime.kit import Spy, call, calls


@tool(effect="write")
async def pay(ctx: ToolContext, amount: float, to: dict | None = None):
    ctx.deps.append(ctx.idempotency_key)


@tool(effect="idempotent")
async def put(ctx: ToolContext, amount: float, to: dict | None = None):
    ctx.deps.append(ctx.idempotency_key)


async def keys_of(*answers, dispatch="d", run_id="r"):
    keys, spec, journal = [], AgentSpec(), Journal()
    started = Started(
        run_id=run_id, tenant="t", env="e", session_id="s", text="", first=True, spec=spec, dispatch=dispatch
    )

    async def equip():
        return Resources(Toolkit.build(spec, [pay, put], ()), Spy([*answers, "done"]), keys)

    await Turn(open_run(started, journal), journal).run([], equip)
    return keys


async def test_a_run_that_starts_over_makes_the_same_keys_however_the_model_writes_its_calls():
    first = await keys_of(
        calls(call("pay", amount=150, to={"a": 1, "b": 2}), call("pay", amount=5), call("pay", amount=5))
    )
    again = await keys_of(
        calls(call("pay", amount="much") | {"id": "x"}, call("pay", amount=5.0) | {"id": "y"}),
        calls(call("pay", to={"b": 2.0, "a": 1}, amount=150.0) | {"id": "z"}),
        calls(call("pay", amount=5)),
        run_id="another",
    )
    assert (len({*first}), again) == (3, [first[1], first[0], first[2]])


async def test_another_dispatch_tool_or_argument_makes_another_key():
    made = calls(
        call("pay", amount=1), call("put", amount=1), call("pay", amount=1.5), call("pay", amount=1, to={})
    )
    assert len({*await keys_of(made), *await keys_of(made, dispatch="other")}) == 8
