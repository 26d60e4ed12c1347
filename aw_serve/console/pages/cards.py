"""A card shows a run to the person who decides on it. Its submitted form becomes a resume's input."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from aw_ledger.ledger import Ledger
from aw_runtime.core.approvals import Approval
from aw_runtime.core.events import Intended, Resumed, ToolLost
from aw_runtime.core.history import Transcript
from aw_runtime.core.keys import idempotency_key
from aw_runtime.core.messages import ToolCall
from aw_runtime.core.result import trail_of
from aw_runtime.core.resume import decider_of
from aw_runtime.core.state import PendingCall, State
from aw_serve.console.actions import who_decides
from aw_serve.console.pages.arguments import Field, FieldProblem, fields_of, read_edit, read_number
from aw_serve.console.pages.timeline import decision_words
from aw_serve.console.problems import Problem
from aw_serve.console.users import User
from aw_serve.queries.inbox import needs_person, turns_around
from aw_serve.queries.runs import Run
from aw_serve.queries.text import who_approves
from aw_serve.queries.typed import read_typed

_MISFIT = re.compile(
    r"`edit` doesn't fit (?P<tool>\S+): (at \$\.?(?P<at>\S*), |bad arguments: (?P<of>\S*): )?"
    r"(Value error, )?(?P<why>.*)",
    re.S,
)


@dataclass(slots=True)
class CallForm:
    call: ToolCall
    name: str
    """The call's name in the HTML form."""
    fields: list[Field]
    warning: str | None
    rule: Approval | None = None
    approved_by: Sequence[str | None] = ()
    why_not: str | None = None
    """Why the reader can't decide on the call."""

    @property
    def needs(self) -> str:
        return who_approves(self.rule.groups, self.rule.count, self.rule.by) if self.rule else ""


@dataclass(slots=True)
class Card:
    run: Run
    reader: User
    before: list[Transcript]
    meanwhile: list[Transcript]
    given: Mapping[str, str] = field(default_factory=dict)
    """The submitted form, to show again after a refusal."""
    error: str = ""
    wrong_field: str = ""
    sent: bool = False
    """A decision on the run's park is stored, and no replica has taken it yet."""
    answered: str = ""
    """The id of the park that the card is about, if that is over. The run may have had others since."""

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
        return _call_forms(self.run.state, self.reader) if self.run.state else []

    @property
    def why_not(self) -> str | None:
        """Why the reader can't decide on anything here."""
        if not self.reader.may("decide"):
            return "Only an approver or an operator can decide."
        refusals = [each.why_not for each in self.calls]
        return refusals[0] if refusals and all(refusals) else None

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
        events = (event for event in reversed(self.run.events) if isinstance(event, ToolLost | Intended))
        causes = (event for event in events if not getattr(event, "check", None))
        why = cause.detail if isinstance(cause := next(causes, None), ToolLost) else "Its replica stopped"
        check = pending.check and state.detail
        return {
            "key": idempotency_key(state, pending.checked.call),
            "intent": pending.intent,
            "why": why,
            "check": check,
        }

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
        decisions = (event for event in reversed(self.run.events) if isinstance(event, Resumed))
        return next((event for event in decisions if self.answered in ("", event.park_id)), None)


async def card_of(ledger: Ledger, run: Run, reader: User, turns: int = 3) -> Card:
    return Card(run, reader, *await turns_around(ledger, run, turns))


def may_decide(reader: User, run: Run) -> bool:
    return not Card(run, reader, [], []).why_not


def _call_forms(state: State, reader: User) -> list[CallForm]:
    decider, forms = decider_of(state, who_decides(reader, state.start.tenant)), []
    for shown in state.park.shown_calls if state.park else ():
        pending = state.pending(shown["call_id"])
        # A call keeps its name when one before it has had its approvals, since that park's form may still be open.
        forms.append(form := _form_of(pending, f"call{state.batch.index(pending)}", shown.get("warning")))
        if pending in state.unapproved:
            form.rule, form.approved_by = pending.checked.approval, [each.by for each in pending.counted]
            form.why_not = pending.why_not_by(decider)
    return forms


def _form_of(pending: PendingCall, name: str, warning: str | None = None) -> CallForm:
    return CallForm(pending.checked.call, name, fields_of(pending.checked, name), warning)


def read_decision(run: Run, reader: User, form: Mapping[str, str]) -> dict[str, Any]:
    given: dict[str, Any] = {"park_id": form.get("park_id", "")}
    if not ((state := run.state) and state.park and state.park.id == given["park_id"]):
        return given  # The run has left that park, and `actions.resume` will say so.
    if reason := form.get("reason", "").strip():
        given["reason"] = reason
    match state.park.reason, form.get("choice"):
        case "approval_required", "deny":
            return given | {"approve": False}
        case "approval_required", "approve":
            calls = [each for each in _call_forms(state, reader) if not each.why_not]
            chosen = [
                each for each in calls if form.get(each.name) or (len(calls) == 1 and "ticks" not in form)
            ]
            if calls and not chosen:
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


def show_refusal(card: Card, problem: Problem) -> None:
    """Reword a refusal, which may name JSON fields, for someone who filled in a form, and mark the field at fault."""
    card.error = re.sub(r"^`extend\.\w+`", "The amount", problem.message)
    card.wrong_field = problem.field_name if isinstance(problem, FieldProblem) else ""
    if misfit := _MISFIT.fullmatch(problem.message):
        path = re.sub(r"\[(\d+)\]", r".\1", misfit["at"] or misfit["of"] or "")
        fields = (each for form in card.calls if form.call.name == misfit["tool"] for each in form.fields)
        wrong = next((each for each in fields if each.argument == path and each.kind != "drop"), None)
        card.error = f"{wrong.label if wrong else 'The change'} was refused: {misfit['why']}"
        card.wrong_field = wrong.name if wrong else ""
