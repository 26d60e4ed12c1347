"""Replays one turn, and says how that compares with its record."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, get_args

from aw_runtime.core.events import Event
from aw_runtime.core.state import State
from aw_serve.evals.actions import Action, Difference, actions_of, first_difference
from aw_serve.evals.batch import outage_in
from aw_serve.evals.figures import Used
from aw_serve.evals.judge import Judge, NoVerdict, admitted_text
from aw_serve.evals.recording import NoReplay, Recording
from aw_serve.evals.replay import Replay
from aw_serve.evals.sealed import SealedPacks
from aw_serve.queries.conversation import shown_turn
from aw_serve.queries.runs import Run
from aw_serve.queries.text import json_text

Verdict = Literal["same", "changed", "strayed", "failed", "skipped"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
Line = tuple[str, str]
"""A kind, as in a conversation's items, and its text."""
_LONGEST_TEXT, _LONGEST_RESULT, _MOST_LINES, _TURNS_JUDGED = 1500, 200, 30, 3


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    live_reads: bool = False
    agent: str = ""
    in_place_of: str = ""
    judge: str = ""
    baseline: bool = False
    step: int = 1


@dataclass(frozen=True, slots=True)
class Side:
    """A turn as it was, or as it is now. Its texts are cut, since a report may have thousands."""

    lines: list[Line] = field(default_factory=list)
    used: Used = field(default_factory=Used)
    has_ended: bool = False


@dataclass(slots=True, kw_only=True, eq=False)
class Replayed:
    run_id: str
    agent: str
    message: str = ""
    verdict: Verdict = "skipped"
    why: str | None = None
    """Why the turn was skipped, or how it failed."""
    difference: Difference | None = None
    was: Side = field(default_factory=Side)
    now: Side = field(default_factory=Side)
    baseline: Verdict | None = None
    """The verdict with the agent's recorded settings."""
    judged: dict[str, str] | None = None
    spent: Used = field(default_factory=Used)
    outage: str | None = None

    @property
    def was_tried(self) -> bool:
        return self.verdict != "skipped"

    @property
    def is_reworded(self) -> bool:
        was, now = ([text for kind, text in side.lines if kind == "agent"] for side in (self.was, self.now))
        return was != now

    def fields(self) -> dict[str, Any]:
        found: dict[str, Any] = {"run_id": self.run_id, "agent": self.agent, "verdict": self.verdict}
        if change := self.difference:
            found |= {
                "change": change.title,
                "was": change.was and change.was.fields(),
                "now": change.now and change.now.fields(),
            }
        more = {"why": self.why, "baseline": self.baseline, "judged_by_a_model": self.judged}
        return found | {name: value for name, value in more.items() if value}


async def replay_turn(packs: SealedPacks, options: Options, recording: Recording) -> Replayed:
    """Raises PackFault."""
    found = Replayed(run_id=recording.run.id, agent=recording.run.agent)
    try:
        found.message = _cut(recording.state.start.text, _LONGEST_TEXT)
        new_replay = partial(Replay, packs, recording, live_reads=options.live_reads)
        replay = new_replay(agent=options.agent, in_place_of=options.in_place_of)
        unchanged = new_replay(as_recorded=True) if options.baseline else None
        state = await replay.run(options.step)
    except NoReplay as error:
        found.why = str(error)
        return found
    found.verdict, found.difference = _compare(recording, replay, state)
    found.was, found.now = _side(recording.run.events, recording.state), _side(replay.events, state)
    found.why = state.detail if found.verdict == "failed" else None
    found.outage, spent = outage_in(replay.events), [found.now.used]
    if unchanged and not found.outage:
        found.baseline = _compare(recording, unchanged, await unchanged.run())[0]
        found.outage = outage_in(unchanged.events)
        spent.append(Used.in_events(unchanged.events))
    if options.judge:
        judge = Judge(packs, options.judge, state.start.tenant, state.start.spec, spent)
        found.judged = await _judged(judge, recording, state)
    found.spent = Used.sum(spent)
    return found


def _compare(recording: Recording, replay: Replay, state: State) -> tuple[Verdict, Difference | None]:
    has_ended = recording.state.ending and not recording.ended_in_a_park
    was = actions_of(recording.run.events, recording.state if has_ended else None, replay.arguments)
    now = actions_of(replay.events, state if state.phase == "ended" else None, replay.arguments)
    if difference := first_difference(was, now):
        has_failed = [any(action.kind == "failure" for action in side) for side in (was, now)]
        return "failed" if has_failed == [False, True] else "changed", difference
    following = next(iter(was[len(now) :]), None)
    if call := replay.unrecorded_read:
        return "strayed", Difference(
            following, Action("read", call.name, dict(call.args)), f"Asks {call.name} something new"
        )
    return (
        ("strayed", Difference(following, None, "Waits for a result or a decision that has no record"))
        if following
        else ("same", None)
    )


async def _judged(judge: Judge, recording: Recording, state: State) -> dict[str, str] | None:
    """None unless both sides have replied, and in other words."""
    was, now = (
        each.ending.reply if each.ending and each.completed else "" for each in (recording.state, state)
    )
    if not (was and now) or was == now:
        return None
    earlier = [
        {"user": turn[0].content, "reply": turn.reply} for turn in recording.first_history[-_TURNS_JUDGED:]
    ]
    try:
        return await judge.compare([*earlier, {"user": admitted_text(recording.run.events)}], was, now)
    except NoVerdict as error:
        return {"better": "unknown", "reason": str(error)}


def _side(events: list[Event], state: State) -> Side:
    items = shown_turn(Run(state.start.run_id, "ended", state=state, events=events))["items"][1:]
    return Side([*map(_line, items[-_MOST_LINES:])], Used.in_events(events), state.phase == "ended")


def _line(item: dict[str, Any]) -> Line:
    match kind := item["kind"]:
        case "tool":
            result = (
                _cut(json_text(item["result"]), _LONGEST_RESULT)
                if item["status"] == "ok"
                else item["status"].replace("unknown", "not made")
            )
            return kind, f"{item['name']}({_cut(json_text(item['args']), _LONGEST_TEXT)}) \u2192 {result}"
        case "handoff":
            return kind, f"{item['from']} hands off to {item['to']}"
        case "decision":
            approved = item.get("approve", {}).values()
            said = (
                "Denied"
                if approved and not any(approved)
                else "Approved" + " with changes" * ("edit" in item)
                if approved
                else "Resumed"
            )
            return kind, said + (f" by {item['by']}" if item["by"] else "")
    return kind, _cut(item["text"] or "", _LONGEST_TEXT)


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}\u2026"
