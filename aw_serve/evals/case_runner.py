"""Plays a case to its agent's real model, with the case's results in the tools' place."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from aw_runtime.agent import Agent, assemble
from aw_runtime.core.events import CheckedCall, ToolEnded
from aw_runtime.core.result import TurnResult, code_of
from aw_runtime.core.resume import InvalidResume
from aw_runtime.core.spec import AgentSpec
from aw_runtime.core.state import State
from aw_runtime.core.team import reachable
from aw_runtime.engine.parts import Fact
from aw_runtime.engine.resources import Resources, Toolkit
from aw_runtime.engine.results import screen_end
from aw_runtime.engine.team import tool_names
from aw_runtime.engine.tools import Tool
from aw_runtime.retrieval.by_tool import ToolSearch
from aw_runtime.session import Session
from aw_serve.evals.arguments import comparable
from aw_serve.evals.batch import outage_in
from aw_serve.evals.cases import Answer, Expect, FiledCase, Turn
from aw_serve.evals.figures import Used
from aw_serve.evals.judge import Judge, NoVerdict
from aw_serve.evals.sealed import SealedPacks, is_sealed
from aw_serve.packs.fault import PackFault
from aw_serve.queries.text import json_text

Made = tuple[str, Any]
"""A call's name and arguments."""


class _Failed(Exception):
    """The case can't go on."""


@dataclass(slots=True)
class Attempt:
    filed: FiledCase
    failures: list[str] = field(default_factory=list)
    lines: list[tuple[str, str]] = field(default_factory=list)
    spent: Used = field(default_factory=Used)
    outage: str | None = None
    was_tried: bool = True


def tools_of(spec: AgentSpec, toolkit: Toolkit) -> set[str]:
    """The names that a case may use."""
    search = [toolkit.knowledge.tool.schema.name] if isinstance(toolkit.knowledge, ToolSearch) else []
    return {
        *toolkit.tools,
        *tool_names(spec),
        *search,
        "withdraw_request",
        *["transfer_to_human"] * bool(spec.human_handoff),
    }


class CaseRunner:
    """For one attempt at a case. With no `judge`, the agent's own model judges."""

    def __init__(self, packs: SealedPacks, filed: FiledCase, judge: str = "") -> None:
        self._packs, self._filed, self._case, self._judge = packs, filed, filed.case, judge
        self._turn = self._case.turns[0]
        self._tools: dict[str, Tool] = {}
        self._arguments: dict[str, Any] = {}
        """Each call's as its tool would have got them, by its id."""
        self._answers_used: list[Answer] = []
        self._unanswered_search: str | None = None
        self._used: dict[str, Used] = {}
        """By run."""
        self._conversation = [each.model_dump() for each in self._case.history]

    async def agent(self) -> Agent:
        """Raises PackFault, also for a name that the case has wrong."""
        find = self._packs.finder(self._case.tenant, self._case.agent)
        if not (first := find(self._case.agent)):
            raise PackFault(*self._filed.unknown_names(None))
        team = [(spec, await self._equip(spec)) for spec in reachable(first, find)]
        if faults := self._filed.unknown_names(
            {name for spec, each in team for name in tools_of(spec, each.toolkit)}
        ):
            raise PackFault(*faults)
        others = [assemble(spec, each.toolkit, each.model, (), each.fallbacks) for spec, each in team[1:]]
        own, self._spec, self._deps = team[0][1], first, team[0][1].deps
        return assemble(first, own.toolkit, own.model, others, own.fallbacks)

    async def run(self) -> Attempt:
        """It stops at the first turn that fails."""
        agent, attempt = await self.agent(), Attempt(self._filed)
        session = Session(agent, deps=self._deps, tenant=self._case.tenant, history=self._conversation)
        judge = Judge(self._packs, self._judge, self._case.tenant, self._spec)
        runs: dict[str, TurnResult] = {}
        for number, turn in enumerate(self._case.turns, 1):
            self._turn, self._answers_used = turn, []
            attempt.lines.append(
                ("user", turn.user)
                if turn.user is not None
                else ("decision", "Approved" if turn.approve else "Denied")
            )
            try:
                result = await self._play(
                    session, turn, next((each for each in runs.values() if each.parked), None)
                )
                made = _calls_in(result, runs.get(result.run_id), self._arguments)
                calls = [(name, comparable(self._tools.get(name), args)) for name, args in made]
                runs[result.run_id], attempt.outage = result, outage_in(result, result.detail)
                self._used[result.run_id] = Used.by(result)
                attempt.lines += [
                    *(("tool", _shown(call)) for call in calls),
                    ("agent", result.response or result.error or ""),
                ]
                self._conversation.append(
                    {"user": turn.user or "(No message.)", "reply": result.response or result.error or ""}
                )
                failures = [*_unmet(turn.expect, result, calls)] or await self._judged(judge, turn.expect)
            except (_Failed, InvalidResume, NoVerdict, ValueError) as error:
                failures = [str(error)]
            if failures:
                attempt.failures = [f"turn {number}: {failure}" for failure in failures]
                break
        attempt.spent = Used.sum([*self._used.values(), *judge.used])
        return attempt

    async def _play(self, session: Session, turn: Turn, parked: TurnResult | None) -> TurnResult:
        if turn.user is not None:
            result = await session.send(turn.user, input=self._case.input | {"user_text": turn.user})
        elif parked and parked.stop_reason == "approval_required":
            result = await _decide(session, turn, parked)
        else:
            raise _Failed("nothing is waiting for approval")
        if self._unanswered_search:
            raise _Failed(f"it searched with {self._unanswered_search}, which has no result in this turn")
        return result

    async def _judged(self, judge: Judge, expect: Expect) -> list[str]:
        doubt = expect.judge and await judge.doubt(self._conversation, expect.judge)
        return [f'a model judged that "{expect.judge}" doesn\'t hold: {doubt}'] if doubt else []

    async def _equip(self, spec: AgentSpec) -> Resources:
        resources = await self._packs.equip(
            self._case.tenant,
            spec,
            self._stand_in,
            lambda toolkit, tool: tool.schema.name in toolkit.memory_tools,
        )
        toolkit = resources.toolkit
        self._tools |= toolkit.tools
        if isinstance(search := toolkit.knowledge, ToolSearch):
            toolkit = replace(toolkit, knowledge=ToolSearch(self._searching(search.tool)))
        if toolkit.best_facts and self._case.facts:
            toolkit = replace(toolkit, best_facts=self._facts)
        return replace(resources, toolkit=toolkit)

    async def _facts(self, *_: object) -> list[Fact]:
        return [Fact(text, "") for text in self._case.facts]

    def _searching(self, tool: Tool) -> Tool:
        async def invoke(*_: object) -> Any:
            if tool.schema.name not in self._turn.results:
                self._unanswered_search = tool.schema.name
            return self._turn.results.get(tool.schema.name)

        return replace(tool, invoke=invoke, function=invoke)

    async def _stand_in(self, checked: CheckedCall, state: State, resources: Resources) -> ToolEnded | None:
        call, tool = checked.call, resources.toolkit.tools[checked.call.name]
        self._arguments[call.id], args = call.args, comparable(tool, call.args)
        fitting = [
            each
            for each in self._turn.results_for
            if each.matches(call.name, args) or each.matches(call.name, call.args)
        ]
        unused = [each for each in fitting if not any(each is used for used in self._answers_used)]
        if fitting:
            self._answers_used.append(answer := (unused or fitting[-1:])[0])
        elif call.name in self._turn.results:
            answer = Answer(name=call.name, result=self._turn.results[call.name])
        elif is_sealed(tool):
            self._used[state.start.run_id] = Used.by(state)
            raise _Failed(f"it called {_shown((call.name, call.args))}, which has no result in this turn")
        else:
            return None
        event = ToolEnded(call_id=call.id, result=answer.result)
        event = event if answer.error is None else replace(event, status="error", result=answer.error)
        await screen_end(event, call, state, resources)
        return event


async def _decide(session: Session, turn: Turn, result: TurnResult) -> TurnResult:
    """Decide as all the people whom the calls need, one after another."""
    assert result.parked
    asked, number = {call["call_id"] for call in result.parked["calls"]}, 0
    while result.parked and (
        calls := [call for call in result.parked.get("calls", ()) if call["call_id"] in asked]
    ):
        rules, number = [call.get("approval", {}) for call in calls], number + 1
        as_customer = all(rule.get("by") == "customer" for rule in rules)
        edit = {call["call_id"]: turn.edit[call["name"]] for call in calls if call["name"] in turn.edit}
        result = await session.resume(
            result.parked["id"],
            approve=turn.approve,
            reason=turn.reason,
            edit=edit if number == 1 else None,
            by=f"approver {number}",
            groups=[group for rule in rules for group in rule.get("groups", ())],
            as_customer=as_customer,
        )
    return result


def _calls_in(result: TurnResult, before: TurnResult | None, arguments: Mapping[str, Any]) -> list[Made]:
    """The calls that were made since `before`, and those that now wait for approval."""
    known = {entry.get("call_id") for entry in before.trail} if before else set()
    parked = result.parked or {}
    made = [entry for entry in result.trail if entry["kind"] == "tool_call" and entry["call_id"] not in known]
    calls = [*made, *parked.get("calls", ()), *parked.get("also", ())]
    return [(call["name"], arguments.get(call["call_id"], call["args"])) for call in calls]


def _unmet(expect: Expect, result: TurnResult, calls: list[Made]) -> Iterator[str]:
    code, left = code_of(result.stop_reason), iter(calls)
    if expect.outcome and expect.outcome not in (code, result.stop_reason):
        yield f"its outcome is {code}, not {expect.outcome}" + (
            f": {result.detail}" if result.detail and code != "ok" else ""
        )
    elif not expect.outcome and code != "ok" and not result.parked:
        yield f"it failed with {code}: {result.detail or result.error}"
    if missing := next(
        (each for each in expect.calls if not any(each.matches(*call) for call in left)), None
    ):
        in_order = " after the calls before it" * any(missing.matches(*call) for call in calls)
        made = ", ".join(map(_shown, calls)) or "nothing"
        yield f"it didn't call {_shown((missing.name, missing.args))}{in_order}; it called {made}"
    yield from (
        f"it called {_shown(call)}, which it must never call" for call in calls if call[0] in expect.never
    )
    reply = result.response.casefold()
    yield from (f'its reply lacks "{text}"' for text in expect.reply_has if text.casefold() not in reply)
    yield from (f'its reply has "{text}"' for text in expect.reply_lacks if text.casefold() in reply)


def _shown(call: Made) -> str:
    return f"{call[0]}({json_text(call[1]) if call[1] else ''})"
