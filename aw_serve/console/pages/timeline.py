"""A run's steps as rows with bars."""

from dataclasses import dataclass
from itertools import count
from typing import Any

from aw_runtime.core import events as e
from aw_runtime.core.values import as_text
from aw_serve.console.pages.render import duration, words
from aw_serve.queries.runs import Run
from aw_serve.queries.steps import Step, steps_of
from aw_serve.queries.text import counted

_LONGEST_PAUSE = 0.2
"""The longest bar for a pause, as a share of the run's working time. A park of days would dwarf the calls."""
_ACTS = {"take_over": "Taken over", "say": "Answered", "hand_back": "Handed back"}
_PARKS = {
    "approval_required": "Asked for approval",
    "budget_exceeded": "Ran out of budget",
    "needs_reconciliation": "Asked whether a write happened",
    "waiting": "Parked until a result comes",
}


@dataclass(slots=True)
class Row:
    number: int
    step: Step
    kind: str
    title: str
    note: str
    record: dict[str, Any]
    pause: bool
    left: float = 0
    width: float = 0
    """`left` and `width` are percentages."""
    prompt: int = 0
    """The number of the step's model call, if it made one."""


def rows_of(run: Run) -> list[Row]:
    if not run.events:
        return []
    rows, gaps, last_at, prompts = [], [], run.events[0].at, count(1)
    for number, (step, record) in enumerate(zip(steps_of(run.events), run.shown_events(), strict=True)):
        kind, title, note = _describe(step)
        if title:
            rows.append(Row(number, step, kind, title, note, record, step.paused))
            rows[-1].prompt = (
                next(prompts)
                if isinstance(step.event, e.Answered) or getattr(step.event, "given", None)
                else 0
            )
            gaps.append(max(0, step.event.at - last_at))
            last_at = step.event.at
    longest = _LONGEST_PAUSE * sum(gap for row, gap in zip(rows, gaps, strict=True) if not row.pause) or 1
    gaps = [min(gap, longest) if row.pause else gap for row, gap in zip(rows, gaps, strict=True)]
    scale, end = 100 / (sum(gaps) or 1), 0.0
    for row, gap in zip(rows, gaps, strict=True):
        end += gap * scale
        row.width = max(0.6, min(end, (gap if row.pause else row.step.seconds) * scale))
        row.left = max(0, min(end, 100) - row.width)
    return rows


def decision_words(event: e.Resumed) -> str:
    verdicts = [*event.approve.values()]
    if verdicts:
        what = "Approved" if all(verdicts) else "Approved in part" if any(verdicts) else "Denied"
        what += " with changes" if isinstance(event, e.Edited) and event.edit else ""
    elif event.extend:
        what = "Budget extended"
    else:
        what = "Marked as not having happened" if event.retry else "Marked as having happened"
    return f"{what} by {event.by}" if event.by else what


def _pairs(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}: {as_text(value)}" for name, value in values.items())


def _describe(step: Step) -> tuple[str, str, str]:
    """A step's kind, its title and a line about it. A step with no title gets no row."""
    event, tool = step.event, step.call.name if step.call else ""
    judged = ", ".join(f"{v.cap_id}: {v.outcome}" for v in getattr(event, "verdicts", ()))
    match event:
        case e.Started(act=act) if act:
            return "person", f"{_ACTS[act.kind]} by {act.by}", event.text
        case e.Started():
            return "user", "Message", event.text
        case e.Admitted() | e.Guarded():
            title = "Guardrail" if judged else "Rewritten by a hook" if event.text is not None else ""
            return "guard", title, judged or event.text or ""
        case e.Retrieved():
            found = f"{counted(len(event.passages), 'passage')}, {counted(len(event.facts), 'fact')}"
            return (
                "tool",
                "Search",
                event.detail or ", ".join([found, *dict.fromkeys(p.source for p in event.passages)]),
            )
        case e.Compacted():
            return "model", "History summed up", event.summary.text if event.summary else event.detail or ""
        case e.Answered():
            calls = ", ".join(checked.call.name for checked in event.calls)
            notes = (event.text, calls and f"Calls {calls}", event.cut and "Cut off", event.misfit, judged)
            return "model", "Model", " \u00b7 ".join(note for note in notes if isinstance(note, str) and note)
        case e.Reviewed() | e.Upgraded():
            return "person", "", ""
        case e.HandedOff():
            return "agent", f"Handed off to {event.spec.agent_id}", ""
        case e.Delegated():
            return "agent", f"Asked {event.spec.agent_id}", str(step.call and step.call.args.get("task"))
        case e.Intended():
            return "write", f"{tool} begins", _pairs(step.call.args) if step.call else ""
        case e.Withdrawn():
            return "tool", f"{tool} wasn't called after all", ""
        case e.ToolEnded(by_check=True):
            return "tool", f"{tool} had happened, its check found", as_text(event.result)
        case e.ToolLost() if event.check:
            return "bad", f"{tool} was checked", event.detail
        case e.ToolEnded(status="ok"):
            return "tool", f"{tool} returned", as_text(event.result)
        case e.ToolEnded():
            how = "failed" if event.status == "error" else "wasn't run"
            return "bad", f"{tool} {how}", event.detail or as_text(event.result)
        case e.ToolLost():
            return "bad", f"{tool} has an unknown outcome", event.detail
        case e.Waiting():
            return "tool", f"{tool} waits", f"For up to {duration(event.timeout)}"
        case e.Completed(timed_out=True):
            return "bad", f"{tool} timed out", ""
        case e.Completed():
            return "tool", f"{tool} was answered", event.error or as_text(event.result)
        case e.Parked():
            calls = ", ".join(call["name"] for call in event.details.get("calls", ()))
            return "person", _PARKS[event.reason], calls or event.details.get("budget", "")
        case e.Resumed():
            changes = [*map(_pairs, event.edit.values())] if isinstance(event, e.Edited) else []
            said = filter(None, (*changes, _pairs(event.extend), event.reason))
            return "person", decision_words(event), " \u00b7 ".join(said)
        case e.Recovered():
            title = "Crash" if event.cause == "crash" else "Handed over"
            return "bad" if event.cause == "crash" else "agent", title, f"Carried on by {event.replica}"
        case e.Stopped():
            return "bad", f"Stopped: {words(event.reason).lower()}", event.detail or event.message
    return "end", "Ended", event.reply
