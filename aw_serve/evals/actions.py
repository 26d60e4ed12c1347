"""What a turn did that matters, and how two turns differ in that."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Literal

from aw_runtime.core import events as e
from aw_runtime.core.arguments import with_defaults
from aw_runtime.core.messages import ToolCall
from aw_runtime.core.result import outcome_of
from aw_runtime.core.state import State
from aw_serve.queries.text import json_text, who_approves

_MOST_VALUES = 4
_ENDINGS = {
    "final_reply": "replies",
    "conversation_ended": "ends the conversation",
    "with_human": "ends with a person",
}


@dataclass(frozen=True, slots=True)
class Action:
    """A call counts once the model has asked for it, even if it is then denied."""

    kind: Literal["call", "handoff", "budget", "ending", "failure", "read"]
    name: str
    args: dict[str, Any] = field(default_factory=dict)
    approval: str = ""
    """What a call waits for, in words."""

    def fields(self) -> dict[str, Any]:
        call = {"args": self.args, "approval": self.approval or None} if self.kind in ("call", "read") else {}
        return {"kind": self.kind, "name": self.name, **call}

    @property
    def brief(self) -> str:
        verbs = {"handoff": "hands off to", "budget": "runs out of", "failure": "fails with"}
        return (
            _ENDINGS[self.name] if self.kind == "ending" else f"{verbs.get(self.kind, 'calls')} {self.name}"
        )

    def __str__(self) -> str:
        args = f"({json_text(self.args)})" if self.kind in ("call", "read") else ""
        return f"{self.brief}{args}" + (f", which needs {self.approval}" if self.approval else "")


def actions_of(
    events: Sequence[e.Event], ended: State | None, arguments: Callable[[ToolCall], dict[str, Any]]
) -> list[Action]:
    """A wait or a write in doubt comes from the tool, and not from the agent, so those parks are left out."""
    actions, schemas = list[Action](), dict[str, Any]()

    def arguments_then(call: ToolCall) -> dict[str, Any]:
        """With the defaults that the tool had at the time, which today's may differ from."""
        schema = schemas.get(call.name, {})
        return arguments(replace(call, args=with_defaults(call.args, schema, schema)))

    for event in events:
        if isinstance(event, e.Answered) and event.given:
            schemas |= {tool.name: tool.parameters for tool in event.given.offered or ()}
        actions += _actions_in(event, arguments_then)
    if ended:
        code, terminated_by = outcome_of(ended)
        actions.append(Action("ending", terminated_by) if code == "ok" else Action("failure", code))
    return actions


def _actions_in(event: e.Event, arguments: Callable[[ToolCall], dict[str, Any]]) -> Iterator[Action]:
    if isinstance(event, e.Parked) and event.reason == "budget_exceeded":
        yield Action("budget", event.details["budget"])
    for checked in (each for each in event.calls if not each.error) if isinstance(event, e.Answered) else ():
        if checked.hands_off or checked.transfers:
            yield Action("handoff", checked.agent or "a person")
        elif checked.effect != "read" or checked.withdraws or checked.needs_approval:
            rule = checked.approval
            waits_for = (
                who_approves(rule.groups, rule.count, rule.by)
                if rule
                else "approval" * checked.needs_approval
            )
            yield Action("call", checked.call.name, arguments(checked.call), waits_for)


@dataclass(frozen=True, slots=True)
class Difference:
    was: Action | None
    now: Action | None
    title: str
    """The same for like changes."""

    @property
    def lines(self) -> list[str]:
        """For a call that both sides make, only the values that differ."""
        was, now = self.was, self.now
        if was and now and (was.kind, was.name) == (now.kind, now.name) and was.args != now.args:
            return [*islice(_changed_values(was.args, now.args, ""), _MOST_VALUES)]
        return [f"was: {was or 'parked'}", f"now: {now or 'waits'}"]

    @property
    def rank(self) -> int:
        """Calls with effects come first in a report."""
        kinds = {action.kind for action in (self.was, self.now) if action}
        return 3 if "read" in kinds else 0 if "call" in kinds else 1 if "failure" in kinds else 2


def _changed_values(was: Any, now: Any, path: str) -> Iterator[str]:
    if isinstance(was, dict) and isinstance(now, dict) and was.keys() == now.keys():
        for key in was:
            yield from _changed_values(was[key], now[key], f"{path}.{key}")
    elif isinstance(was, list) and isinstance(now, list) and len(was) == len(now):
        for place, pair in enumerate(zip(was, now, strict=True)):
            yield from _changed_values(*pair, f"{path}[{place}]")
    elif was != now:
        yield f"{path[1:] or 'arguments'}: {json_text(was):.150} \u2192 {json_text(now):.150}"


def first_difference(was: Sequence[Action], now: Sequence[Action]) -> Difference | None:
    """None if one is the start of the other."""
    for place, (old, new) in enumerate(zip(was, now, strict=False)):
        if old != new:
            return Difference(old, new, _title(was[place:], now[place:]))
    if len(now) > len(was):
        return Difference(None, now[len(was)], f"Now {now[len(was)].brief}, where it was parked")
    return None


def _title(was: Sequence[Action], now: Sequence[Action]) -> str:
    old, new = was[0], now[0]
    if new in was and old in now:
        return f"Now {new.brief} before it {old.brief}"
    if new.kind == old.kind == "call" and new.name == old.name and new not in was and old not in now:
        if changed := sorted(
            name for name in old.args | new.args if old.args.get(name) != new.args.get(name)
        ):
            return f"Calls {new.name}, but changes {', '.join(changed)}"
        return f"{new.name} needed {old.approval or 'no approval'}, and now needs {new.approval or 'none'}"
    if (
        new.kind != "failure"
        and old.kind in ("call", "handoff", "budget")
        and (new in was or new.kind == "ending")
    ):
        return f"No longer {old.brief}"
    if old in now or old.kind == "ending":
        return f"Now {new.brief}"
    return f"Now {new.brief}, and no longer {old.brief}"
