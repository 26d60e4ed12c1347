"""Shows a run as a turn of its conversation: what was said, done and decided, with all text whole."""

from collections.abc import Iterator, Sequence
from typing import Any

from aw_runtime.core import events as e
from aw_runtime.core.history import StaffAct, Transcript
from aw_runtime.core.messages import Attachment
from aw_runtime.core.result import outcome_of, park_of, sources_of
from aw_serve.queries.runs import Run
from aw_serve.queries.steps import Step, steps_of
from aw_serve.queries.text import when

Item = dict[str, Any]


def shown_turn(turn: Run | Transcript) -> dict[str, Any]:
    if isinstance(turn, Run):
        return _shown_run(turn)
    return {
        "run_id": turn.run_id,
        "at": None,
        "agent": None,
        "state": "ended",
        "outcome": None,
        "items": _items_in(turn),
    }


def shown_calls(run: Run) -> set[str]:
    """The calls' arguments and results that the customer may see."""
    answers = (event for event in run.events if isinstance(event, e.Answered))
    return {name for answer in answers for checked in answer.calls for name in checked.for_customer}


def _message(text: str, attachments: Sequence[Attachment] | None) -> Item:
    files = [{"name": f.name, "media_type": f.media_type, "size": f.size} for f in attachments or ()]
    return {"kind": "user", "text": text} | ({"attachments": files} if files else {})


def _of_staff(act: StaffAct, agent: str | None, text: str) -> Item:
    if act.kind == "say":
        return {"kind": "person", "by": act.by, "text": text}
    sides = (agent, "person") if act.kind == "take_over" else ("person", agent)
    return {"kind": "handoff", "from": sides[0], "to": sides[1], "by": act.by}


def _items_in(turn: Transcript) -> list[Item]:
    """The history has a tool's result only as the model read it, and has no decisions."""
    if turn.act:
        return [_of_staff(turn.act, turn.agent, turn.reply)]
    items, results = (
        [_message(turn[0].content, turn[0].attachments)],
        {m.call_id: m for m in turn if m.call_id},
    )
    for answer in (message for message in turn if message.role == "assistant"):
        items += [{"kind": "agent", "agent": None, "text": answer.content}] if answer.content else []
        for call in answer.tool_calls or ():
            result = results.get(call.id)
            about = {"kind": "tool", "agent": None, "call_id": call.id, "name": call.name, "args": call.args}
            status = "not_run" if not result else "error" if result.is_error else "ok"
            items.append(about | {"status": status, "result": result and result.content})
    return [*items, {"kind": "agent", "agent": None, "text": turn.own_reply}] if turn.own_reply else items


def _shown_run(run: Run) -> dict[str, Any]:
    state = run.state
    outcome = "lost" if run.lost else outcome_of(state)[0] if state and state.at_rest else None
    extras = state and {
        "message_id": state.start.requester and state.start.requester.dispatch_id,
        "parked": None if run.lost else park_of(state),
        "sources": sources_of(state),
    }
    return {name: value for name, value in (extras or {}).items() if value} | {
        "run_id": run.id,
        "at": run.started and when(run.started),
        "agent": state.top.spec.agent_id if state else run.agent,
        "state": run.phase,
        "outcome": "unreadable" if run.fault else outcome,
        "items": _items(run),
    }


def _items(run: Run) -> list[Item]:
    if not (state := run.state):
        return []
    if state.start.act:
        return [_of_staff(state.start.act, run.agent, state.start.text)]
    items = [_message(state.start.text, state.start.attachments)]
    tools: dict[str, Item] = {}
    for step in steps_of(run.events):
        for item in _new_items(step, tools):
            items.append(item)
            tools |= {item["call_id"]: item} if item["kind"] == "tool" else {}
    if (ending := state.ending) and state.phase == "ended":
        for tool in tools.values():
            tool |= {"status": "not_run"} if tool["status"] == "pending" else {}
        if ending.reply and items[-1].get("text") != ending.reply:  # A tool or a guardrail gave the reply.
            items.append({"kind": "agent", "agent": state.top.spec.agent_id, "text": ending.reply})
        if state.is_with_human and not state.start.with_human:
            items.append({"kind": "handoff", "from": state.top.spec.agent_id, "to": "person"})
        if not state.completed:
            items.append({"kind": "error", "code": outcome_of(state)[0], "text": ending.message})
    return items


def _new_items(step: Step, tools: dict[str, Item]) -> Iterator[Item]:
    """An event that ends or edits a call changes that call's item in `tools`."""
    match event := step.event:
        case e.Answered():
            if event.text and not step.depth and not event.misfit:
                yield {"kind": "agent", "agent": step.agent, "text": event.text}
            for call in (checked.call for checked in event.calls if not checked.hands_off):
                about = {"call_id": call.id, "name": call.name, "args": call.args}
                yield {"kind": "tool", "agent": step.agent, **about, "status": "pending"}
        case e.HandedOff():
            yield {"kind": "handoff", "from": step.agent, "to": event.spec.agent_id}
        case e.ToolEnded() if event.call_id in tools and tools[event.call_id]["status"] != "denied":
            tools[event.call_id] |= {"status": event.status, "result": event.result}
        case e.Intended() | e.Withdrawn() if event.call_id in tools:
            tools[event.call_id]["status"] = "unknown" if isinstance(event, e.Intended) else "pending"
        case e.Waiting():
            tools[event.call_id]["status"] = "waiting"
        case e.Completed():
            failed = event.error is not None or event.timed_out
            tools[event.call_id] |= {
                "status": "error" if failed else "ok",
                "result": event.error or event.result,
            }
        case e.Resumed():
            yield _decision(event, tools)


def _decision(event: e.Resumed, tools: dict[str, Item]) -> Item:
    in_doubt = next((tool for tool in reversed(tools.values()) if tool["status"] == "unknown"), None)
    item: Item = {"kind": "decision", "by": event.by, "at": when(event.at), "reason": event.reason}
    if event.extend:
        return item | {"extend": event.extend}
    if not event.approve:
        if in_doubt:
            in_doubt |= {"status": "pending"} if event.retry else {"status": "ok", "result": event.result}
        return item | {"resolve": "retry" if event.retry else "happened"}
    for call_id, approved in event.approve.items():
        tools[call_id] |= {} if approved else {"status": "denied"}
    if isinstance(event, e.Edited):
        for call_id, args in event.written.items():
            tools[call_id]["args"] = args
        item["edit"] = event.edit
    return item | {"approve": event.approve}
