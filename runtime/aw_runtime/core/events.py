"""A journal's events. They are stored, so they only ever gain fields, each with a default."""

from dataclasses import dataclass
from typing import Any, Literal

from aw_runtime.core.arguments import with_defaults
from aw_runtime.core.history import Fitted, Summary
from aw_runtime.core.messages import Attachment, Cause, Message, ToolCall
from aw_runtime.core.spec import AgentSpec, Effect, Llm

FORMAT = 6
"""The format in which this release stores a run, and the latest that it reads."""

ParkReason = Literal["budget_exceeded", "approval_required", "needs_reconciliation", "waiting"]
StopReason = Literal[
    "end_turn",
    "max_turn_requests",
    "invalid_output",
    "error",
    "timeout",
    "cancelled",
    "token_budget_exceeded",
]
ErrorCode = Literal["refused", "context_too_long", "park_expired", "guardrail_denied"]
"""Finer reasons. They are apart from StopReason, of which a reader of format 1 must know every value."""


@dataclass(slots=True, kw_only=True)
class Timed:
    at: float = 0
    """Seconds since the epoch, set when the event is recorded."""


@dataclass(slots=True)
class Requester:
    """Who asked for the run. One that `waits` is answered at its end, or at `deadline` (seconds since the epoch)."""

    correlation_id: str | None = None
    dispatch_id: str | None = None
    waits: bool | None = None
    deadline: float | None = None


@dataclass(slots=True)
class Beside:
    """What a side turn is shown of the run that is parked, and the ids that that one's calls have taken."""

    run_id: str
    messages: tuple[Message, ...]
    call_ids: tuple[str, ...]
    handed: dict[str, str] | None = None
    may_withdraw: bool | None = None
    """The side turn's model has the tool that ends the parked run."""


@dataclass(slots=True, kw_only=True)
class Started(Timed):
    type: Literal["started"] = "started"
    format: int = 1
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
    dispatch: str | None = None
    """Names the request, however often it is sent or delivered. Idempotency keys are made from it."""
    compact: bool | None = None
    """The history is to be summed up before the first model call."""
    attachments: tuple[Attachment, ...] | None = None
    requester: Requester | None = None
    beside: Beside | None = None
    user: str | None = None
    """A digest of the tenant, the env and `input.user_id`, for an agent that has memory or colleagues, or redacts."""
    position: str | None = None
    """Its request's, if it may save facts. It saves none once a later request has had them erased."""
    handed: dict[str, str] | None = None
    """The session's handoffs so far: by agent, the one that has its messages now."""
    route: tuple[AgentSpec, ...] | None = None
    """The agents that those lead to from `spec`. The last one answers."""
    unsettled: dict[str, str] | None = None
    """The session's calls whose outcome is unknown: by a call's fingerprint, its key."""
    cancelled_run: str | None = None
    """The parked run that was ended to make way for this one."""

    @property
    def needs_timers(self) -> bool:
        """It asked for a feature that a park's timers serve. Other runs do without them for a while."""
        asked = self.spec.on_text_while_parked == "side_turn" or self.spec.park_timeout
        return bool(asked or self.beside or (self.requester and self.requester.waits))


@dataclass(slots=True)
class Verdict:
    """What a guardrail did, unless it let the text pass as it was. `monitored` is a denial that wasn't enforced."""

    cap_id: str
    direction: Literal["inbound", "outbound"]
    outcome: Literal["denied", "monitored", "rewrote"]


@dataclass(slots=True, kw_only=True)
class Judged(Timed):
    verdicts: tuple[Verdict, ...] | None = None


@dataclass(slots=True, kw_only=True)
class Admitted(Judged):
    """The guardrails and `on_user_message` hooks let the message in. `text` is there if they rewrote it."""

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
    saved: tuple[str, ...] | None = None
    """The day on which each of the facts was saved."""
    duration_ms: int = 0
    detail: str | None = None


@dataclass(slots=True, kw_only=True)
class Guarded(Judged):
    """The guardrails let a tool's result be the reply. `text` is there if they rewrote it."""

    type: Literal["guarded"] = "guarded"
    text: str | None = None
    data: Any = None
    misfit: str | None = None
    """Why the result doesn't fit the output schema, so that the model is to give the reply."""


@dataclass(slots=True)
class Usage:
    tokens_in: int = 0
    tokens_out: int = 0
    cost_usd: float | None = None
    duration_ms: int = 0
    tokens_cached: int | None = None
    estimated: bool | None = None
    model: str | None = None
    """Set if it was a fallback."""
    waited_ms: int | None = None
    """The part of `duration_ms` that was spent waiting for the provider, which isn't the agent's time."""

    @property
    def unpriced(self) -> bool:
        """The cost is unknown. A call that failed with no tokens has no cost to know."""
        return self.cost_usd is None and bool(self.tokens_in or self.tokens_out)


@dataclass(slots=True, kw_only=True)
class Compacted(Timed):
    """Older turns were summed up, or else `detail` says why not. With `more`, another such step follows."""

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
    schema: dict[str, Any] | None = None
    """The schema of the tool's parameters, if the call is shown to an approver."""
    cut: bool | None = None
    """Its answer was cut off. It has an `error`, but no tool has failed."""
    blocked: bool | None = None
    """Likewise, since a side turn may not make it, or it comes after a handoff."""
    agent: str | None = None
    """The one that it asks, or that it `hands_off` to."""
    hands_off: bool | None = None
    withdraws: bool | None = None
    """The call ends the run that is parked beside this side turn."""
    args: dict[str, Any] | None = None
    """The arguments with their defaults, as the tool will get them. Set only in a batch that parks."""

    @property
    def fixed_args(self) -> dict[str, Any] | None:
        """What the tool is to get, if a person was asked. Before format 6, only the schema kept the defaults."""
        if self.args is None and self.schema:
            return dict(with_defaults(self.call.args, self.schema, self.schema))
        return self.args

    @property
    def shown_args(self) -> dict[str, Any]:
        """For a person. They include the defaults that `args` can't hold, such as one that skips a validator."""
        schema = self.schema or {}
        return dict(self.call.args if self.args is None else with_defaults(self.args, schema, schema))

    @property
    def label(self) -> str:
        """For metrics and spans. A refused call may bear any name that a user talked the model into."""
        return "(refused)" if self.error else self.call.name


@dataclass(slots=True, kw_only=True)
class Answered(Judged):
    """A model's answer, as the `after_model` hooks, the guardrails and redaction left it."""

    type: Literal["answered"] = "answered"
    text: str
    usage: Usage
    calls: tuple[CheckedCall, ...] = ()
    reasoning: tuple[dict[str, Any], ...] | None = None
    skip_push: bool = False
    follow_up: str | None = None
    data: Any = None
    misfit: str | None = None
    """Why the text doesn't fit the output schema."""
    cut: bool | None = None
    """By the token limit."""
    origin: str | None = None
    parts: tuple[dict[str, Any], ...] | None = None
    fitted: Fitted | None = None
    detail: str | None = None
    """Why a fallback was asked."""
    secret: str | None = None
    """The run's wait tokens are made from it. It comes with the first calls, or with the first event after them."""
    ends_conversation: bool | None = None


@dataclass(slots=True)
class Review:
    """A call's arguments as its tool will get them. With `waits`, it has come to need approval, or to need it again."""

    args: dict[str, Any]
    waits: bool = False
    schema: dict[str, Any] | None = None


@dataclass(slots=True, kw_only=True)
class Reviewed(Timed):
    """A person is to be asked about calls that have changed, or whose rules have, since they were planned."""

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
    key: str | None = None
    """The call's idempotency key."""
    idempotent: bool | None = None
    fingerprint: str | None = None
    """A digest of an idempotent call's name, and of its arguments as the tool gets them."""


@dataclass(slots=True, kw_only=True)
class Withdrawn(Timed):
    """The call just intended was not made after all."""

    type: Literal["withdrawn"] = "withdrawn"
    call_id: str


@dataclass(slots=True, kw_only=True)
class ToolEnded(Timed):
    """`result` is the tool's value if the status is `ok`, and otherwise a text for the model."""

    type: Literal["tool_ended"] = "tool_ended"
    call_id: str
    status: Literal["ok", "error", "blocked"] = "ok"
    result: Any = None
    duration_ms: int = 0
    detail: str | None = None
    unsure: bool | None = None
    """A write reported an error, and may have happened all the same."""
    withheld: bool | None = None
    """A hook or a redaction failed on its result, and a note stands in for that."""
    unsettled: bool | None = None
    """An idempotent call ended with no word on whether it, or an earlier attempt, has happened."""


@dataclass(slots=True, kw_only=True)
class ToolLost(Timed):
    """A write ended in a way that doesn't tell whether it happened."""

    type: Literal["tool_lost"] = "tool_lost"
    call_id: str
    detail: str
    duration_ms: int = 0


@dataclass(slots=True, kw_only=True)
class Waiting(Timed):
    """A tool has returned, and its result is to come within `timeout` seconds."""

    type: Literal["waiting"] = "waiting"
    call_id: str
    timeout: float
    duration_ms: int = 0


@dataclass(slots=True, kw_only=True)
class Completed(Timed):
    """A call that was waiting, or in doubt, has its result or its `error`. It ends the park."""

    type: Literal["completed"] = "completed"
    call_id: str
    result: Any = None
    error: str | None = None
    timed_out: bool | None = None


@dataclass(slots=True, kw_only=True)
class Parked(Timed):
    type: Literal["parked"] = "parked"
    id: str
    reason: ParkReason
    details: dict[str, Any]
    expires_at: str | None = None
    """In ISO 8601. It is set when the event is recorded."""

    @property
    def shown_calls(self) -> list[dict[str, Any]]:
        """Those that it is about: none for a budget."""
        return [self.details["call"]] if "call" in self.details else self.details.get("calls", [])


@dataclass(slots=True, kw_only=True)
class Resumed(Timed):
    type: Literal["resumed"] = "resumed"
    park_id: str
    extend: dict[str, int | float] | None = None
    approve: dict[str, bool] | None = None
    reason: str | None = None
    retry: bool = False
    result: Any = None
    other: Any = None
    """The input's other fields, for the record."""
    by: str | None = None
    secret: str | None = None


@dataclass(slots=True, kw_only=True)
class Edited(Resumed):
    """An approval that changes arguments: by call id, their new values."""

    type: Literal["edited", "merged"] = "merged"  # type: ignore[assignment]
    """`edited`, from before format 6, replaces whole objects. `merged` merges them at every depth."""
    edit: dict[str, dict[str, Any]]
    args: dict[str, dict[str, Any]] | None = None
    """The edited calls' whole arguments."""


@dataclass(slots=True, kw_only=True)
class Recovered(Timed):
    """A replica took the run over. The planner has no use for this; a person reading the journal does."""

    type: Literal["recovered"] = "recovered"
    cause: Literal["crash", "handover"]
    replica: str = ""
    secret: str | None = None


@dataclass(slots=True, kw_only=True)
class Stopped(Judged):
    """Something outside the plan ended the turn. `message` is for the end user, `detail` is not."""

    type: Literal["stopped"] = "stopped"
    reason: StopReason
    message: str
    transient: bool = False
    detail: str | None = None
    usage: Usage | None = None
    """Set if it happened during a model call."""
    code: ErrorCode | None = None
    reply: str | None = None
    interrupted: bool | None = None
    """By a new message, which is to see this turn in the history."""
    local: bool | None = None
    """It ends only the sub-agent that is at work."""
    cause: Cause | None = None
    """Set if a provider is why."""
    superseded_by: str | None = None
    """The dispatch whose message ended this parked run."""


@dataclass(slots=True, kw_only=True)
class Ended(Timed):
    type: Literal["ended"] = "ended"
    reason: StopReason
    reply: str = ""


Event = (
    Started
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


@dataclass(slots=True)
class Progress:
    """News for whoever watches a turn. It is not recorded."""

    type: Literal["model.started", "model.delta", "model.retracted", "summary.started", "tool.started"]
    """`model.retracted` takes back the deltas of this attempt."""
    text: str = ""
    call: ToolCall | None = None
    llm: Llm | None = None


class Stop(Exception):
    """Raised inside a turn to end it. `after` is the end of a call that was made all the same."""

    def __init__(self, event: Stopped, after: ToolEnded | None = None) -> None:
        super().__init__(event.message)
        self.event, self.after = event, after
