"""The events of a journal. They are stored, so a change to their shape needs a new FORMAT: see `upgrade.py`."""

from dataclasses import dataclass, field
from operator import not_
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field

from aw_runtime.core.approvals import Approval, Decider
from aw_runtime.core.arguments import Arguments, with_defaults
from aw_runtime.core.history import Fitted, StaffAct, Summary
from aw_runtime.core.messages import Attachment, Cause, Message, ToolCall, ToolSchema
from aw_runtime.core.spec import AgentSpec, Effect

FORMAT = 8
"""The format in which this release stores runs and turns, and the latest that it reads."""

ParkReason = Literal["budget_exceeded", "approval_required", "needs_reconciliation", "waiting"]
StopReason = Literal[
    "end_turn",
    "max_turn_requests",
    "invalid_output",
    "error",
    "refused",
    "context_too_long",
    "guardrail_denied",
    "timeout",
    "park_expired",
    "cancelled",
    "token_budget_exceeded",
]

T = TypeVar("T")
Sparse = Annotated[T, Field(exclude_if=not_)]
"""A field that is left out of the JSON while it is false, zero or empty."""


@dataclass(slots=True, kw_only=True)
class Timed:
    at: float = 0
    """Seconds since the epoch, set when the event is recorded."""


@dataclass(slots=True, kw_only=True)
class Opening(Timed):
    """An event with which a replica begins a run, or takes it up again."""

    version: str | None = None
    """The version of the agent that the replica has."""


@dataclass(slots=True)
class Requester:
    """Who asked for the run. A requester that `waits` is answered at the run's end, or at `deadline`."""

    correlation_id: str | None = None
    dispatch_id: str | None = None
    waits: Sparse[bool] = False
    deadline: float | None = None
    """Seconds since the epoch."""
    people: Sparse[tuple[str, ...]] = ()
    """The `person_key`s of the console's user who sent the request."""


@dataclass(slots=True)
class Beside:
    """What a side turn knows of the parked run: a summary for the model, and the call ids that are taken."""

    run_id: str
    messages: tuple[Message, ...]
    call_ids: tuple[str, ...]
    handed: Sparse[dict[str, str]] = field(default_factory=dict)
    may_withdraw: Sparse[bool] = False
    """The side turn's model has the tool that ends the parked run."""


@dataclass(slots=True, kw_only=True)
class Started(Opening):
    type: Literal["started"] = "started"
    format: int = FORMAT
    run_id: str
    tenant: str
    env: str
    session_id: str
    text: str
    input: Any = None
    first: bool
    """No turn came before this one in the session."""
    spec: AgentSpec
    digest: str | None = None
    """The digest of the agent's pack."""
    dispatch: str | None = None
    """Names the request, however often it is sent or delivered. Idempotency keys are made from it."""
    compact: Sparse[bool] = False
    """The history is to be summarised before the first model call."""
    attachments: Sparse[tuple[Attachment, ...]] = ()
    requester: Requester | None = None
    beside: Beside | None = None
    """Set for a side turn."""
    user: str | None = None
    """A digest of the tenant, the env and `input.user_id`."""
    position: str | None = None
    """The request's position, if it names a user or may save facts. A user's forget covers what came before it."""
    handed: Sparse[dict[str, str]] = field(default_factory=dict)
    """The session's handoffs so far: each agent that handed off, and the agent that it handed to."""
    route: Sparse[tuple[AgentSpec, ...]] = ()
    """The agents to which those handoffs lead from `spec`. The last agent answers."""
    unsettled: Sparse[dict[str, str]] = field(default_factory=dict)
    """The idempotency keys of the session's calls whose outcome is unknown, by each call's fingerprint."""
    cancelled_run: str | None = None
    """The parked run that was ended to make way for this run."""
    with_human: Sparse[bool] = False
    """A person has the conversation, so the message is only stored."""
    act: StaffAct | None = None
    """Set if the run is no message of the user's. Then `text` is what the person says."""

    @property
    def needs_timers(self) -> bool:
        """Whether a park's timers must be stored before its commit. Other runs may park while the timers are away."""
        asked = self.spec.on_text_while_parked == "side_turn" or self.spec.park_timeout
        return bool(asked or self.beside or (self.requester and self.requester.waits))


@dataclass(slots=True, kw_only=True)
class Upgraded(Timed):
    """The events that follow are in a later format than the run began in.

    An older release can't read this event, so it leaves the run alone, and never misreads what follows.
    """

    type: Literal["upgraded"] = "upgraded"
    format: int = FORMAT


@dataclass(slots=True)
class Verdict:
    """What a guardrail did, unless it let the text pass as it was. `monitored` is a denial that wasn't enforced."""

    cap_id: str
    direction: Literal["inbound", "outbound"]
    outcome: Literal["denied", "monitored", "rewrote"]


@dataclass(slots=True, kw_only=True)
class Judged(Timed):
    """An event whose text the guardrails have seen."""

    verdicts: Sparse[tuple[Verdict, ...]] = ()


@dataclass(slots=True, kw_only=True)
class Admitted(Judged):
    """The guardrails and `on_user_message` hooks let the message in. `text` is set if they rewrote it."""

    type: Literal["admitted"] = "admitted"
    text: str | None = None


@dataclass(frozen=True, slots=True)
class Passage:
    source: str
    text: str
    heading: str | None = None
    page: int | None = None


@dataclass(slots=True, kw_only=True)
class Retrieved(Timed):
    """What the model is shown beside the user's message. `detail` says why a search failed."""

    type: Literal["retrieved"] = "retrieved"
    passages: tuple[Passage, ...] = ()
    facts: tuple[str, ...] = ()
    saved: Sparse[tuple[str, ...]] = ()
    """The day on which each of the facts was saved."""
    duration_ms: int = 0
    detail: str | None = None


@dataclass(slots=True, kw_only=True)
class Guarded(Judged):
    """The guardrails let a tool's result be the reply. `text` is set if they rewrote it."""

    type: Literal["guarded"] = "guarded"
    text: str | None = None
    data: Any = None
    misfit: str | None = None
    """Why the result doesn't fit the output schema. The model then gives the reply."""


@dataclass(slots=True)
class Usage:
    tokens_in: int = 0
    tokens_out: int = 0
    cost_usd: float | None = None
    duration_ms: int = 0
    tokens_cached: Sparse[int] = 0
    estimated: Sparse[bool] = False
    model: str | None = None
    """The fallback's name, if a fallback answered."""
    waited_ms: Sparse[int] = 0
    """The part of `duration_ms` that was spent waiting for the provider, which isn't the agent's time."""

    @property
    def unpriced(self) -> bool:
        """The cost is unknown. A call that failed with no tokens has no cost to know."""
        return self.cost_usd is None and bool(self.tokens_in or self.tokens_out)


@dataclass(slots=True, kw_only=True)
class Compacted(Timed):
    """Older turns were summarised, or else `detail` says why not. With `more`, another such step follows."""

    type: Literal["compacted"] = "compacted"
    summary: Summary | None = None
    usage: Usage
    more: bool = False
    detail: str | None = None


@dataclass(slots=True)
class CheckedCall:
    """A tool call, with what was decided about it before any of its batch ran."""

    call: ToolCall
    effect: Effect = "read"
    needs_approval: bool = False
    ends_turn: bool = False
    error: str | None = None
    """Why the call won't be made."""
    schema: dict[str, Any] | None = None
    """The schema of the tool's parameters, if the call is shown to an approver."""
    cut: Sparse[bool] = False
    """The `error` is that the model's answer was cut off, so no tool has failed."""
    blocked: Sparse[bool] = False
    """The `error` is that the call isn't allowed, as in a side turn or after a handoff, so no tool has failed."""
    agent: str | None = None
    """The agent that the call asks, or `hands_off` to."""
    hands_off: Sparse[bool] = False
    withdraws: Sparse[bool] = False
    """The call ends the run that is parked beside this side turn."""
    transfers: Sparse[bool] = False
    """The call gives the conversation to a person."""
    approval: Approval | None = None
    """Who has to approve, if the call needs approval and not just anyone's."""
    has_check: Sparse[bool] = False
    """The tool can find out whether its write has happened."""
    shown: Sparse[bool] = False
    """The customer may see the arguments and the result."""
    args: Arguments | None = None
    """The arguments with their defaults, as the tool will get them. Set only in a batch that parks."""
    defaults_hidden: Sparse[bool] = False
    """The approver is shown only the arguments that the model wrote."""

    @property
    def shown_args(self) -> Arguments:
        """The arguments for a person, even with defaults that `args` can't hold, such as one that skips a validator."""
        if self.args is None or self.defaults_hidden:
            return dict(self.call.args)
        return dict(with_defaults(self.args, self.schema or {}, self.schema or {}))

    @property
    def for_customer(self) -> list[str]:
        """What the customer may see of the call, each as `CALL_ID.FIELD`."""
        is_theirs = self.approval and self.approval.by == "customer"
        return [
            f"{self.call.id}.{name}"
            for name in (("args", "result") if self.shown else ("args",) if is_theirs else ())
        ]

    @property
    def label(self) -> str:
        """The name for metrics and spans. A refused call may bear any name that a user talked the model into."""
        return "(refused)" if self.error else self.call.name


Span = tuple[int, int]
"""The start and the end of a slice."""


@dataclass(slots=True, kw_only=True)
class Given:
    """What a model call was given, with no copy of what the journal and the history have. See `prompts.py`."""

    turns: int = 0
    """How many turns of history the run had."""
    last_turn: str | None = None
    """The run of the last of those turns."""
    messages: tuple[Span | dict[str, Any], ...]
    """Slices of the known messages, and each message that a hook made or that was cut to fit."""
    system_prompt: str | None = None
    """Set if a hook changed it."""
    offered: tuple[ToolSchema, ...] | None = None
    """The tools before any hook, unless they are the same as for the call before."""
    tools: tuple[Span | dict[str, Any], ...] | None = None
    """Set if a hook changed them."""


@dataclass(slots=True, kw_only=True)
class Answered(Judged):
    """A model's answer, as the `after_model` hooks, the guardrails and redaction left it."""

    type: Literal["answered"] = "answered"
    text: str
    usage: Usage
    calls: tuple[CheckedCall, ...] = ()
    reasoning: Sparse[tuple[dict[str, Any], ...]] = ()
    skip_push: bool = False
    follow_up: str | None = None
    data: Any = None
    misfit: str | None = None
    """Why the text doesn't fit the output schema."""
    cut: Sparse[bool] = False
    """The token limit cut the answer off."""
    origin: str | None = None
    parts: Sparse[tuple[dict[str, Any], ...]] = ()
    fitted: Fitted | None = None
    detail: str | None = None
    """Why a fallback was asked."""
    secret: str | None = None
    """The run's wait tokens are made from this. It comes with the first calls, or with the first event after them."""
    ends_conversation: Sparse[bool] = False
    given: Given | None = None


@dataclass(slots=True)
class Review:
    """A call's arguments as its tool will get them. With `waits`, the call now needs approval, or needs it again."""

    args: Arguments
    waits: bool = False
    schema: dict[str, Any] | None = None
    approval: Approval | None = None


@dataclass(slots=True, kw_only=True)
class Reviewed(Timed):
    """A person is to be asked about calls whose tools or approval rules have changed since they were planned."""

    type: Literal["reviewed"] = "reviewed"
    calls: dict[str, Review]


@dataclass(slots=True, kw_only=True)
class HandedOff(Timed):
    """The call has ended, and another agent carries on."""

    type: Literal["handed_off"] = "handed_off"
    call_id: str
    spec: AgentSpec


@dataclass(slots=True, kw_only=True)
class Delegated(Timed):
    """A sub-agent takes the call's task. The events that follow are its own, until it has an answer or fails."""

    type: Literal["delegated"] = "delegated"
    call_id: str
    spec: AgentSpec


@dataclass(slots=True, kw_only=True)
class Intended(Timed):
    """A tool that isn't a `read` is about to be called. From here on, it may have had its effect."""

    type: Literal["intended"] = "intended"
    call_id: str
    replica: str = ""
    key: str = ""
    """The call's idempotency key."""
    idempotent: Sparse[bool] = False
    fingerprint: str | None = None
    """A digest of an idempotent call's name, and of its arguments as the tool gets them."""


@dataclass(slots=True, kw_only=True)
class Withdrawn(Timed):
    """The call just intended was not made after all."""

    type: Literal["withdrawn"] = "withdrawn"
    call_id: str


@dataclass(slots=True, kw_only=True)
class ToolEnded(Timed):
    """A call has ended. `result` is the tool's value if the status is `ok`, and otherwise a text for the model."""

    type: Literal["tool_ended"] = "tool_ended"
    call_id: str
    status: Literal["ok", "error", "blocked"] = "ok"
    result: Any = None
    duration_ms: int = 0
    detail: str | None = None
    unsure: Sparse[bool] = False
    """A write reported an error, and may have happened all the same."""
    withheld: Sparse[bool] = False
    """A hook or a redaction failed on the result, so `result` is a note in its place."""
    unsettled: Sparse[bool] = False
    """An idempotent call ended with no word on whether it, or an earlier attempt, has happened."""
    by_check: Sparse[bool] = False
    """A write was in doubt, and its tool's `check` gave this result."""


@dataclass(slots=True, kw_only=True)
class ToolLost(Timed):
    """A write ended in a way that doesn't tell whether it happened."""

    type: Literal["tool_lost"] = "tool_lost"
    call_id: str
    detail: str
    duration_ms: int = 0
    check: str | None = None
    """Set if the event is of the tool's `check`, to what that gave."""


@dataclass(slots=True, kw_only=True)
class Waiting(Timed):
    """A tool has returned, and its result is to come within `timeout` seconds."""

    type: Literal["waiting"] = "waiting"
    call_id: str
    timeout: float
    duration_ms: int = 0


@dataclass(slots=True, kw_only=True)
class Completed(Opening):
    """A call that was waiting, or in doubt, has its result or its `error`. This ends the park."""

    type: Literal["completed"] = "completed"
    call_id: str
    result: Any = None
    error: str | None = None
    timed_out: Sparse[bool] = False


@dataclass(slots=True, kw_only=True)
class Parked(Timed):
    type: Literal["parked"] = "parked"
    id: str
    reason: ParkReason
    details: dict[str, Any]
    expires_at: str | None = None
    """In ISO 8601, set when the event is recorded."""
    since: float | None = None
    """Set if the run is in the same park again, after an approval that wasn't enough, to when it first parked."""

    @property
    def began(self) -> float:
        return self.since or self.at

    @property
    def rules(self) -> list[Approval | None]:
        """Who has to approve each call."""
        return [
            Approval(**call["approval"]) if "approval" in call else None
            for call in self.details.get("calls", ())
        ]

    @property
    def is_for_staff(self) -> bool:
        """Whether the run waits for a member of staff, and not only for a result or for its customer."""
        only_customer = bool(self.rules) and all(rule and rule.by == "customer" for rule in self.rules)
        return self.reason != "waiting" and not only_customer

    @property
    def shown_calls(self) -> list[dict[str, Any]]:
        """The calls that the park is about. A park for a budget has none."""
        return [self.details["call"]] if "call" in self.details else self.details.get("calls", [])


@dataclass(slots=True, kw_only=True)
class Resumed(Opening):
    type: Literal["resumed"] = "resumed"
    park_id: str
    extend: Sparse[dict[str, int | float]] = field(default_factory=dict)
    approve: Sparse[dict[str, bool]] = field(default_factory=dict)
    reason: str | None = None
    retry: bool = False
    result: Any = None
    other: Any = None
    """The input's other fields, for the record."""
    by: str | None = None
    decider: Decider | None = None
    secret: str | None = None


@dataclass(slots=True, kw_only=True)
class Edited(Resumed):
    """An approval that changes arguments. Each field is by call id."""

    type: Literal["merged"] = "merged"  # type: ignore[assignment]
    edit: dict[str, Arguments]
    """The changes that the approver sent."""
    written: dict[str, Arguments] = field(default_factory=dict)
    """What the model wrote, with those changes."""
    args: dict[str, Arguments] = field(default_factory=dict)
    """The same with their defaults, as the tool will get them."""
    defaults_hidden: Sparse[bool] = False
    """The edited calls are shown as `written`."""


@dataclass(slots=True, kw_only=True)
class Recovered(Opening):
    """A replica took the run over. The time since the event before doesn't count as the run's."""

    type: Literal["recovered"] = "recovered"
    cause: Literal["crash", "handover"]
    replica: str = ""
    secret: str | None = None


@dataclass(slots=True, kw_only=True)
class Stopped(Judged):
    """Something outside the plan ended the turn. `message` is for the end user, and `detail` for the operator."""

    type: Literal["stopped"] = "stopped"
    reason: StopReason
    message: str
    transient: bool = False
    detail: str | None = None
    usage: Usage | None = None
    """Set if the turn stopped during a model call."""
    reply: Sparse[str] = ""
    interrupted: Sparse[bool] = False
    """A new message stopped the turn, and is to see it in the history."""
    local: Sparse[bool] = False
    """Only the sub-agent that is at work has stopped."""
    cause: Cause | None = None
    """Set if a provider's failure stopped the turn."""
    superseded_by: str | None = None
    """The dispatch whose message ended this parked run."""
    given: Given | None = None
    """Set if the turn stopped during a model call."""
    refusal: str | None = None
    """The error's code, if the request was refused before any agent had it."""


@dataclass(slots=True, kw_only=True)
class Ended(Timed):
    type: Literal["ended"] = "ended"
    reason: StopReason
    reply: str = ""


Event = (
    Started
    | Upgraded
    | Admitted
    | Retrieved
    | Guarded
    | Compacted
    | Answered
    | Reviewed
    | HandedOff
    | Delegated
    | Intended
    | Withdrawn
    | ToolEnded
    | ToolLost
    | Waiting
    | Completed
    | Parked
    | Resumed
    | Edited
    | Recovered
    | Stopped
    | Ended
)
