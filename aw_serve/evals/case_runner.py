"""Plays a case to its agent's real model, with the case's results in the tools' place."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from aw_runtime.agent import Agent, assemble
from aw_runtime.core.events import Answered, CheckedCall, Event, ToolEnded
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
from aw_runtime.session import Journal, Session
from aw_serve.evals.arguments import comparable
from aw_serve.evals.batch import outage_in
from aw_serve.evals.cases import Answer, Expect, FiledCase, Turn
from aw_serve.evals.figures import Used
from aw_serve.evals.judge import Judge, NoVerdict, admitted_text
from aw_serve.evals.sealed import SealedPacks, is_sealed
from aw_serve.packs.fault import PackFault
from aw_serve.queries.text import json_text, who_approves


class Asked(NamedTuple):
    checked: CheckedCall
    args: Any
    """As they are compared."""


class _OpenSession(Session):
    """`journal` is that of the run which went on last."""

    async def _run(
        self, state: State, journal: Journal, secrets: Mapping[str, str] | None, first: Event | None = None
    ) -> TurnResult:
        self.journal = journal
        return await super()._run(state, journal, secrets, first)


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
        self._waiting: set[str] = set()
        """The ids of the calls that wait for this turn's decision."""
        self._made: list[CheckedCall] = []
        """In this turn."""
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
        """Play the case's turns in order, and stop at the first that fails."""
        agent, attempt = await self.agent(), Attempt(self._filed)
        session = _OpenSession(agent, deps=self._deps, tenant=self._case.tenant, history=self._conversation)
        judge = Judge(self._packs, self._judge, self._case.tenant, self._spec)
        runs, read = dict[str, TurnResult](), Counter[str]()
        for number, turn in enumerate(self._case.turns, 1):
            self._turn, self._answers_used, self._made, self._waiting = turn, [], [], set()
            attempt.lines.append(
                ("user", turn.user)
                if turn.user is not None
                else ("decision", "Approved" if turn.approve else "Denied")
            )
            try:
                result = await self._play(
                    session, turn, next((each for each in runs.values() if each.parked), None)
                )
                events, read[result.run_id] = session.journal[read[result.run_id] :], len(session.journal)
                runs[result.run_id], attempt.outage, calls = result, outage_in(events), self._calls_in(events)
                self._used[result.run_id] = Used.by(result)
                attempt.lines += [
                    *(("tool", _shown(call)) for call in calls),
                    ("agent", result.response or result.error or ""),
                ]
                said = admitted_text(events) if turn.user else "(No message.)"
                self._conversation.append({"user": said, "reply": result.response or result.error or ""})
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
        elif parked and parked.parked and parked.stop_reason == "approval_required":
            self._waiting = {
                call["call_id"] for call in (*parked.parked["calls"], *parked.parked.get("also", ()))
            }
            if unused := turn.edit.keys() - {call["name"] for call in parked.parked["calls"]}:
                raise _Failed(f"it edits {min(unused)}, which isn't waiting for approval")
            result = await _decide(session, turn, parked)
        else:
            raise _Failed("nothing is waiting for approval")
        if self._unanswered_search:
            raise _Failed(f"it searched with {self._unanswered_search}, which has no result in this turn")
        return result

    def _calls_in(self, events: list[Event]) -> list[Asked]:
        """The calls of an earlier turn that have now run, and then those that the model has asked for."""
        asked = [each for event in events if isinstance(event, Answered) for each in event.calls]
        ids = {each.call.id for each in asked}
        calls = [*(each for each in self._made if each.call.id not in ids), *asked]
        return [Asked(each, comparable(self._tools.get(each.call.name), each.call.args)) for each in calls]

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
        self._made.append(checked)
        if not (answer := self._answer_to(checked, comparable(tool, call.args))):
            if not is_sealed(tool):
                return None
            self._used[state.start.run_id] = Used.by(state)
            again = " once more" * (sum(each.call.name == call.name for each in self._made) > 1)
            raise _Failed(
                f"it called {_written(call.name, call.args)}{again}, which has no result in this turn"
            )
        event = ToolEnded(call_id=call.id, result=answer.result)
        event = event if answer.error is None else replace(event, status="error", result=answer.error)
        if not self._case.recorded:
            await screen_end(event, call, state, resources)
        return event

    def _answer_to(self, checked: CheckedCall, args: Any) -> Answer | None:
        """A read may be asked any number of times. A second payment must not pass for the first."""
        call, turn, is_read = checked.call, self._turn, checked.effect == "read"
        fitting = [
            each
            for each in turn.results_for
            if each.matches(call.name, args) or each.matches(call.name, call.args)
        ]
        unused = [each for each in fitting if not any(each is used for used in self._answers_used)]
        if answers := unused or fitting[-1:] * is_read:
            self._answers_used.append(answers[0])
            return answers[0]
        made = [each.call for each in self._made if each.call.name == call.name]
        approved = sum(each.id in self._waiting for each in made)
        listed = sum(each.name == call.name for each in turn.expect.calls)
        is_expected = is_read or len(made) <= max(1, approved + listed)
        return (
            Answer(name=call.name, result=turn.results[call.name])
            if call.name in turn.results and is_expected
            else None
        )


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


def _unmet(expect: Expect, result: TurnResult, calls: list[Asked]) -> Iterator[str]:
    code = "with_human" if result.stop_reason == "with_human" else code_of(result.stop_reason)
    left = iter(calls)
    if expect.outcome and expect.outcome not in (code, result.stop_reason):
        yield f"its outcome is {code}, not {expect.outcome}" + (
            f": {result.detail}" if result.detail and code != "ok" else ""
        )
    elif not expect.outcome and code not in ("ok", "with_human") and not result.parked:
        yield f"it failed with {code}: {result.detail or result.error}"
    if missing := next(
        (each for each in expect.calls if not any(each.is_met_by(*call) for call in left)), None
    ):
        in_order = " after the calls before it" * any(missing.is_met_by(*call) for call in calls)
        as_needed = " with the `approval` that is expected" * (missing.approval is not None)
        made = ", ".join(map(_shown, calls)) or "nothing"
        yield f"it didn't call {_written(missing.name, missing.args)}{as_needed}{in_order}; it called {made}"
    yield from (
        f"it called {_shown(call)}, which it must never call"
        for call in calls
        if call.checked.call.name in expect.never
    )
    reply = result.response.casefold()
    yield from (f'its reply lacks "{text}"' for text in expect.reply_has if text.casefold() not in reply)
    yield from (f'its reply has "{text}"' for text in expect.reply_lacks if text.casefold() in reply)


def _shown(call: Asked) -> str:
    checked, rule = call.checked, call.checked.approval
    needs = f" (needs {who_approves(rule.groups, rule.count, rule.by)})" if rule else ""
    return _written(checked.call.name, call.args) + (" (rejected)" if checked.error else needs)


def _written(name: str, args: Any) -> str:
    return f"{name}({json_text(args) if args else ''})"
