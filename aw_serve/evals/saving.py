"""Writes a recorded run as a case."""

import io
import json
import re
from collections import defaultdict
from typing import Any

from ruamel.yaml import YAML

from aw_digits import dumps
from aw_runtime.core import events as e
from aw_runtime.core.result import outcome_of
from aw_runtime.engine.tools import provider_name
from aw_serve.evals.cases import OUTCOMES, approvers_of
from aw_serve.evals.recording import NoReplay, RecordedCall, Recording

Json = dict[str, Any]
_NOT_KEPT = ("user_text", "text", "session_id", "attachments")


def file_name_for(recording: Recording, name: str = "") -> str:
    words = re.findall(r"[a-z0-9]+", (name or recording.state.start.text).lower())[:6]
    return "-".join([*words, *[recording.run.id[-6:]] * (not (name and words))])[-80:] + ".yaml"


def case_text(recording: Recording, name: str = "") -> str:
    """A case that expects what the run did. Raises NoReplay."""
    start = recording.state.start
    if start.attachments or start.beside:
        raise NoReplay("it has attachments" if start.attachments else "it was answered beside a parked run")
    history, given = recording.first_history, start.input if isinstance(start.input, dict) else {}
    recent = history[max(0, len(history) - start.spec.limits.max_history_turns) :]
    optional = {
        "tenant": start.tenant != "default" and start.tenant,
        "input": {key: value for key, value in given.items() if key not in _NOT_KEPT},
        "history": [{"user": turn[0].content, "reply": turn.reply} for turn in recent if not turn.act],
        "facts": [
            *dict.fromkeys(
                fact for found in recording.searches.values() for each in found for fact in each.facts
            )
        ],
    }
    case = {
        "name": name or " ".join(start.text.split())[:60] or "an empty message",
        "agent": (start.route or [start.spec])[-1].agent_id,
        **{key: value for key, value in optional.items() if value},
        "recorded": True,
        "turns": _turns(recording),
    }
    writer = YAML(typ="safe", pure=True)
    writer.default_flow_style, writer.width, writer.representer.sort_base_mapping_type_on_output = (
        None,
        120,
        False,
    )
    writer.dump(json.loads(dumps([case])), text := io.StringIO())
    return f"# From the run {start.run_id}. It has a customer's words: read it before you share it.\n{text.getvalue()}"


def _turns(recording: Recording) -> list[Json]:
    """A turn for the message, and one for each approval. It ends at a park that a case can't answer."""
    searched = {
        provider_name(knowledge.tool): [
            {"source": each.source, "text": each.text} for each in found[0].passages
        ]
        for agent, found in recording.searches.items()
        if found and (knowledge := recording.specs[agent].knowledge) and knowledge.tool
    }
    turns, turn, park = list[Json](), _Turn({"user": recording.state.start.text}, searched), None
    by_agents = {
        each.call.id
        for event in recording.run.events
        if isinstance(event, e.Answered)
        for each in event.calls
        if each.agent or each.transfers
    }
    for event in recording.run.events:
        match event:
            case e.Answered():
                turn.calls += [
                    _expected(each)
                    for each in event.calls
                    if not (each.error or (each.agent and not each.hands_off))
                ]
            case e.ToolEnded() | e.Waiting() | e.Intended() if (
                event.call_id in recording.calls.keys() - by_agents
            ):
                turn.made[event.call_id] = recording.calls[event.call_id]
            case e.Parked(reason="approval_required" | "budget_exceeded") if not event.since:
                turns.append(turn.fields(event.reason))
                turn, park = _Turn({}, searched), event
            case e.Resumed() if park and event.park_id == park.id:
                if len({*event.approve.values()}) != 1:
                    return turns
                edit = {
                    recording.calls[id_].call.name: args for id_, args in getattr(event, "edit", {}).items()
                }
                more = {"edit": edit, "reason": event.reason}
                turn.given = {"approve": all(event.approve.values())} | {
                    key: value for key, value in more.items() if value
                }
    if not turn.given or (recording.state.park and recording.state.park.reason == "approval_required"):
        return turns
    code, terminated_by = outcome_of(recording.state)
    is_known = not (recording.state.park or recording.ended_in_a_park)
    return [
        *turns,
        turn.fields(
            (terminated_by if terminated_by in OUTCOMES and code == "ok" else code) if is_known else ""
        ),
    ]


def _expected(checked: e.CheckedCall) -> Json:
    """A read's arguments are left out, since a model may ask the same in other words."""
    call: Json = {"name": checked.call.name} | (
        {"args": checked.call.args} if checked.effect != "read" else {}
    )
    if approvers := approvers_of(checked):
        call["approval"] = approvers is True or approvers.model_dump(exclude_defaults=True)
    return call


class _Turn:
    def __init__(self, given: Json, searched: Json) -> None:
        self.given, self.calls, self.made, self._searched = (
            given,
            list[Json](),
            dict[str, RecordedCall](),
            searched,
        )

    def fields(self, outcome: str) -> Json:
        by_tool = defaultdict[str, list[Json]](list)
        for each in self.made.values():
            failed = each.outcome and each.outcome.status != "ok"
            answer = {"error" if failed else "result": each.outcome and each.outcome.result}
            by_tool[each.call.name].append({"name": each.call.name, "args": each.call.args, **answer})
        results, results_for = dict(self._searched), []
        for name, answers in by_tool.items():
            if all("result" in each and each["result"] == answers[0].get("result") for each in answers):
                results[name] = answers[0]["result"]
            else:
                results_for += answers
        expect = {key: value for key, value in {"calls": self.calls, "outcome": outcome}.items() if value}
        optional = {"results": results, "results_for": results_for, "expect": expect}
        return self.given | {key: value for key, value in optional.items() if value}
