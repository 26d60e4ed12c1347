"""A card shows a run to the person who decides on it. Its submitted form becomes a resume's input."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from aw_ledger.ledger import Ledger
from aw_runtime.core.events import Intended, Resumed, ToolLost
from aw_runtime.core.history import Transcript
from aw_runtime.core.keys import idempotency_key
from aw_runtime.core.messages import ToolCall
from aw_runtime.core.result import trail_of
from aw_runtime.core.state import PendingCall, State
from aw_serve.console.pages.arguments import Field, fields_of, read_edit, read_number
from aw_serve.console.pages.timeline import decision_words
from aw_serve.console.problems import Problem
from aw_serve.queries.inbox import needs_person, turns_around
from aw_serve.queries.runs import Run
from aw_serve.queries.typed import read_typed


@dataclass(slots=True)
class CallForm:
    call: ToolCall
    name: str
    """The call's name in the HTML form."""
    fields: list[Field]
    warning: str | None


@dataclass(slots=True)
class Card:
    run: Run
    before: list[Transcript]
    meanwhile: list[Transcript]
    given: Mapping[str, str] = field(default_factory=dict)
    """The submitted form, to show again after a refusal."""
    error: str = ""
    sent: bool = False
    """A decision on the run's park is stored, and no replica has taken it yet."""
    answered: str = ""
    """The id of the park that the user has just decided on."""

    @property
    def asks_again(self) -> bool:
        """Whether the run has parked again.

        The new form stays hidden at first, so that a double click can't submit it.
        """
        park = self.run.state and self.run.state.park
        return bool(park and self.answered not in ("", park.id) and needs_person(self.run))

    @property
    def open(self) -> bool:
        return needs_person(self.run) and self.run.state is not None and not (self.sent or self.asks_again)

    @property
    def calls(self) -> list[CallForm]:
        return _call_forms(self.run.state) if self.run.state else []

    @property
    def also(self) -> list[CallForm]:
        """The calls with effects that need no approval, and run only if all that do are approved."""
        state = self.run.state
        others = state.other_effects if state and state.unapproved else ()
        return [_form_of(pending, f"also{number}") for number, pending in enumerate(others)]

    @property
    def done(self) -> list[dict[str, Any]]:
        """The calls that the run has made so far."""
        state = self.run.state
        trail = [] if not state else trail_of(state) if state.at_rest else state.trail
        return [entry for entry in trail if entry["kind"] == "tool_call"]

    @property
    def doubt(self) -> dict[str, Any] | None:
        """The idempotency key, intent and cause of the write that is in doubt, if there is one."""
        if not ((state := self.run.state) and (pending := state.in_doubt)):
            return None
        causes = (event for event in reversed(self.run.events) if isinstance(event, ToolLost | Intended))
        why = cause.detail if isinstance(cause := next(causes, None), ToolLost) else "Its replica stopped"
        return {"key": idempotency_key(state, pending.checked.call), "intent": pending.intent, "why": why}

    @property
    def subject(self) -> str:
        """What the user asked for."""
        return self.run.state.start.text if self.run.state else ""

    @property
    def decision(self) -> str:
        return decision_words(self._latest) if self._latest else ""

    @property
    def decided_calls(self) -> list[dict[str, Any]]:
        """The calls that the last decision approved, with the arguments that they ran with."""
        approved = (self._latest and self._latest.approve) or {}
        return [call for call in self.done if approved.get(call["call_id"])]

    @property
    def _latest(self) -> Resumed | None:
        return next((event for event in reversed(self.run.events) if isinstance(event, Resumed)), None)


async def card_of(ledger: Ledger, run: Run, turns: int = 3) -> Card:
    return Card(run, *await turns_around(ledger, run, turns))


def _call_forms(state: State) -> list[CallForm]:
    return [
        _form_of(state.pending(shown["call_id"]), f"call{number}", shown.get("warning"))
        for number, shown in enumerate(state.park.shown_calls if state.park else ())
    ]


def _form_of(pending: PendingCall, name: str, warning: str | None = None) -> CallForm:
    return CallForm(pending.checked.call, name, fields_of(pending.checked, name), warning)


def read_decision(run: Run, form: Mapping[str, str]) -> dict[str, Any]:
    given: dict[str, Any] = {"park_id": form.get("park_id", "")}
    if not ((state := run.state) and state.park and state.park.id == given["park_id"]):
        return given  # The run has left that park, and `actions.resume` will say so.
    if reason := form.get("reason", "").strip():
        given["reason"] = reason
    match state.park.reason, form.get("choice"):
        case "approval_required", "deny":
            return given | {"approve": False}
        case "approval_required", "approve":
            calls = _call_forms(state)
            chosen = [each for each in calls if len(calls) == 1 or form.get(each.name)]
            if not chosen:
                raise Problem(422, "Tick the calls to approve, or deny them all.")
            edit = {each.call.id: changes for each in chosen if (changes := read_edit(each.fields, form))}
            return given | {"approve": {each.call.id: each in chosen for each in calls}, "edit": edit}
        case "budget_exceeded", "extend":
            amount = read_number("The amount", form.get("amount", ""))
            return given | {"extend": {state.park.details["budget"]: amount}}
        case "needs_reconciliation", "retry":
            return given | {"resolve": {"retry": True}}
        case "needs_reconciliation", "happened":
            return given | {"resolve": {"result": read_typed(form.get("result", "").strip() or "done")}}
    raise Problem(422, "Choose one of the buttons.")


def reword_for_form(refusal: str) -> str:
    """Reword a resume's refusal, which names JSON fields, for someone who filled in a form."""
    refusal = re.sub(r"^`edit` doesn't fit \S+ (at \$\.?)?(, )?", "The change was refused: ", refusal)
    return re.sub(r"^`extend\.\w+`", "The amount", refusal)
