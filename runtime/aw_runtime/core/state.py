"""What a journal's events add up to."""

from dataclasses import dataclass, field
from typing import Any, Literal

from aw_runtime.core.approvals import Decider, why_not
from aw_runtime.core.events import (
    CheckedCall,
    Intended,
    Parked,
    Passage,
    Resumed,
    Retrieved,
    Started,
    StopReason,
    ToolEnded,
    Verdict,
)
from aw_runtime.core.history import Fitted, Summary, Transcript
from aw_runtime.core.messages import Cause, Message, ToolCall, ToolSchema
from aw_runtime.core.secrets import Secrets
from aw_runtime.core.spec import AgentSpec


@dataclass(slots=True)
class SubAgentEffect:
    """A sub-agent's call that has had an effect, or may have if it isn't `sure`."""

    call: ToolCall
    sure: bool

    @property
    def outcome(self) -> str:
        return "done" if self.sure else "outcome unknown"


@dataclass(slots=True, eq=False)
class PendingCall:
    """A call of the current batch. Calls of one `wave` run together."""

    checked: CheckedCall
    wave: int
    needs_approval: bool = False
    approvals: list[Resumed] = field(default_factory=list)
    """The approvals given since the call was last edited."""
    check: str | None = None
    """What the tool's `check` gave, if it couldn't settle the call's latest attempt."""
    intended: bool = False
    intent: Intended | None = None
    """The call's latest intent, even if that was withdrawn or a person had the call retried."""
    outcome: ToolEnded | None = None
    decided: Resumed | None = None
    """The resume that approved or denied the call."""
    edited: bool = False
    waits_until: float | None = None
    in_trail: bool = False
    """The call is in the run's trail, and counted in `call_counts`."""
    answer: ToolEnded | None = None
    """The answer of the call's sub-agent, which the hooks have yet to see."""
    acts: list[SubAgentEffect] | None = None
    """The effects of the call's sub-agent, set once that agent has ended."""

    @property
    def counted(self) -> list[Resumed]:
        """The approvals that count under the call's rule, which may have changed since they were given."""
        counted: list[Resumed] = []
        for each in self.approvals:
            earlier = [other.decider or Decider() for other in counted]
            counted += [] if why_not(self.checked.approval, each.decider or Decider(), earlier) else [each]
        return counted

    @property
    def approved(self) -> bool:
        return len(self.counted) >= (self.checked.approval.count if self.checked.approval else 1)

    def why_not_by(self, decider: Decider) -> str | None:
        """Why that person can't decide on the call."""
        return why_not(self.checked.approval, decider, [each.decider or Decider() for each in self.counted])

    @property
    def under_way(self) -> bool:
        """The call has an effect, has begun, and isn't known to have returned."""
        return self.intended and not self.outcome and self.waits_until is None

    @property
    def refused(self) -> bool:
        """The call will never be made."""
        return bool(self.checked.error or (self.outcome and self.outcome.status == "blocked"))

    @property
    def has_effect(self) -> bool:
        """Whether the call may change anything. A sub-agent's task may, since that agent can call any of its tools."""
        return self.checked.effect != "read" or bool(self.checked.agent and not self.checked.hands_off)

    @property
    def args(self) -> dict[str, Any]:
        """The arguments for the tool. They include its defaults if the call has been shown to a person."""
        return dict(self.checked.args or self.checked.call.args)

    @property
    def shown(self) -> dict[str, Any]:
        """The call as a park or an audit record names it."""
        return {
            "call_id": self.checked.call.id,
            "name": self.checked.call.name,
            "args": self.checked.shown_args,
        }


@dataclass(slots=True)
class Ending:
    reason: StopReason
    reply: str = ""
    message: str | None = None
    transient: bool = False
    data: Any = None
    truncated: bool = False
    interrupted: bool = False
    ends_conversation: bool = False
    denial: Verdict | None = None
    whole: bool = False
    """The whole run ends, even if a sub-agent is at work."""
    cause: Cause | None = None
    superseded_by: str | None = None
    refusal: str | None = None


@dataclass(slots=True)
class FrameAgent:
    """An agent that has held a frame. Its budgets count from `since`, which is what the run had used by then."""

    spec: AgentSpec
    since: dict[str, int | float] = field(default_factory=dict)
    extensions: dict[str, int | float] = field(default_factory=dict)
    steps: int = 0


@dataclass(slots=True, kw_only=True)
class Frame:
    """A conversation with a model: the user's, or a sub-agent's task. A frame outlasts handoffs."""

    spec: AgentSpec
    """The settings of the agent that has the frame now."""
    holders: dict[str, FrameAgent]
    """Each agent that has had the frame, by id, in the order in which they came."""
    asked_by: ToolCall | None = None
    """The call that gave the task, if this is a sub-agent's frame."""
    admitting: bool = True
    """The agent's guardrails and hooks have yet to see the message."""
    handed_by: str | None = None
    """The agent that handed off, while the next agent is `admitting`."""
    steps: int = 0
    messages: list[Message] = field(default_factory=list)
    batch: list[PendingCall] = field(default_factory=list)
    acts: list[SubAgentEffect] = field(default_factory=list)
    retrieving: bool = False
    retrieved: Retrieved | None = None
    pending_reply: ToolEnded | None = None
    """A tool's result that is to be the reply, once the guardrails and the output schema have judged it."""
    closing: Literal["turn", "conversation"] | None = None
    """What a call has ended without data that fits the output schema. The model is to give that, with no tools."""
    fitted: Fitted | None = None
    had_failed_call: bool = False
    """A call has failed, or was blocked."""
    follow_up: str | None = None

    @property
    def holder(self) -> FrameAgent:
        return self.holders[self.spec.agent_id]


@dataclass(slots=True)
class State(Frame):
    """A run, and the frame that is at work in it. Each frame in `callers` is waiting for the next."""

    start: Started
    last_at: float
    format: int
    """The format of the journal's latest event."""
    phase: Literal["new", "working", "ended"] = "new"
    callers: list[Frame] = field(default_factory=list)
    agent_changes: int = 0
    """How often the agent at work has changed."""
    tasks: int = 0
    """How many tasks sub-agents have been given."""
    handed: dict[str, str] = field(default_factory=dict)
    summary: Summary | None = None
    trail: list[dict[str, Any]] = field(default_factory=list)
    call_ids: list[str] = field(default_factory=list)
    call_counts: dict[bytes, int] = field(default_factory=dict)
    """How often each call has been made in earlier batches, by its signature. Refused calls don't count."""
    unsure: frozenset[str] = frozenset()
    """The tools with a call whose outcome the model doesn't know. Another call to such a tool needs approval."""
    called_by_failed_agent: frozenset[str] = frozenset()
    """The `unsure` tools that a sub-agent called before it failed."""
    unsettled: dict[str, str] = field(default_factory=dict)
    """The idempotency keys of the calls whose outcome is unknown, by each call's fingerprint."""
    cancelled_run: str | None = None
    """The parked run that this turn's message has ended."""
    unredacted: Started | None = None
    """A new run's first event as it came, until its text has been redacted. It is never stored."""
    secrets: Secrets = field(default_factory=Secrets)
    """The secrets of the request that has the run now. They are never stored."""
    searches: int = 0
    sources: list[Passage] | None = None
    compacting: bool = False
    compactions: int = 0
    park: Parked | None = None
    park_to_repeat: Parked | None = None
    """The park that has just had an approval, and still asks the same of others."""
    with_human: bool = False
    """The turn leaves the conversation with a person, if it completes."""
    ending: Ending | None = None
    detail: str | None = None
    """The details of the latest failure, for the operator."""
    iterations: int = 0
    tool_calls: int = 0
    tokens_in: int = 0
    tokens_out: int = 0
    tokens_cached: int = 0
    estimated: bool = False
    cost_usd: float | None = None
    """The cost of the model calls whose price is known."""
    unpriced: bool = False
    """A model call's price wasn't known."""
    elapsed: float = 0
    parks: int = 0
    effects: int = 0
    """How many calls have begun to tools that aren't reads."""
    writes: int = 0
    withdrawn: bool = False
    """A call was intended, and then not made. If the journal lost its end, the call would seem to have begun."""
    secret: str | None = None
    resumed_at: float = 0
    versions: list[str] = field(default_factory=list)
    """Each version of the agent under which the run has worked, the latest last."""
    offered: tuple[ToolSchema, ...] = ()
    """The tools of the last model call, before any hook."""
    made_messages: list[dict[str, Any]] = field(default_factory=list)
    """The messages that earlier model calls were given, and that are no part of the conversation."""

    @property
    def top(self) -> Frame:
        """The user's conversation."""
        return self.callers[0] if self.callers else self

    @property
    def everyone(self) -> list[FrameAgent]:
        """The agents of every frame, the outermost first."""
        return [holder for frame in (*self.callers, self) for holder in frame.holders.values()]

    def guards_result(self, ends_turn: bool) -> bool:
        """Whether a call's result is to be the reply only if guardrails allow it. Until then nobody may see it."""
        return ends_turn and any(holder.spec.guardrails for holder in self.holders.values())

    @property
    def who(self) -> dict[str, str]:
        """The fields that name the agent at work, in the trail and live events. Empty unless the run has a team."""
        if not self.start.spec.colleagues:
            return {}
        return {"agent": self.spec.agent_id} | ({"parent_call_id": self.asked_by.id} if self.asked_by else {})

    @property
    def message(self) -> str:
        """The text that the agent is to answer, as any agents before it have rewritten it."""
        if self.messages:
            return self.messages[0].content
        return str(self.asked_by.args["task"]) if self.asked_by else self.start.text

    @property
    def used(self) -> dict[str, int | float]:
        """What the run has used, by the names of the budgets."""
        return {
            "steps": self.iterations,
            "tokens": self.tokens_in + self.tokens_out,
            "cost_usd": self.cost_usd or 0,
            "wall_time_seconds": round(self.elapsed, 3),
        }

    @property
    def in_doubt(self) -> PendingCall | None:
        """The write that was begun and has no outcome."""
        for pending in self.batch:
            if pending.under_way and pending.checked.effect == "write":
                return pending
        return None

    @property
    def cost_partial(self) -> bool:
        return self.unpriced and self.cost_usd is not None

    @property
    def unapproved(self) -> list[PendingCall]:
        return [p for p in self.batch if p.needs_approval and not (p.approved or p.outcome or p.refused)]

    @property
    def other_effects(self) -> list[PendingCall]:
        """The calls with effects that are planned beside the unapproved ones, in this batch and its callers'."""
        frames, unapproved = [self, *reversed(self.callers)], self.unapproved
        at_work = [frame.asked_by.id for frame in frames if frame.asked_by]
        return [
            p
            for frame in frames
            for p in frame.batch
            if p.has_effect and not (p.outcome or p.intended or p.refused or p.answer)
            if p not in unapproved and p.checked.call.id not in at_work
        ]

    @property
    def waiting(self) -> list[PendingCall]:
        """The calls whose results are still to come, in the order in which they time out."""
        found = [pending for pending in self.batch if pending.waits_until is not None and not pending.outcome]
        return sorted(found, key=lambda pending: pending.waits_until or 0)

    @property
    def conversational(self) -> bool:
        """Whether the agent may end the conversation. A side turn may not: its flow would leave a run parked."""
        start = self.start
        asked = isinstance(start.input, dict) and start.input.get("conversational") is True
        return bool(asked or start.spec.conversational or self.spec.conversational) and not (
            start.beside or self.callers
        )

    @property
    def takes_side_turns(self) -> bool:
        chosen = self.start.spec.on_text_while_parked
        awaits_approval = bool(self.park and self.park.reason == "approval_required")
        return chosen == "side_turn" if chosen else bool(self.waiting) or awaits_approval

    @property
    def withdrew(self) -> bool:
        """This side turn has withdrawn the request that is parked beside it."""
        return bool(self.start.beside and self.cancelled_run)

    @property
    def transcript(self) -> Transcript:
        """The turn as the history keeps it."""
        turn = Transcript(self.messages)
        turn.summary, turn.fitted, turn.run_id = self.summary, self.fitted, self.start.run_id
        turn.handed, turn.unsettled = self.handed, self.unsettled
        turn.side, turn.user = bool(self.start.beside), self.start.user
        turn.agent, turn.parked, turn.act = self.start.spec.agent_id, self.parks > 0, self.start.act
        turn.with_human = self.is_with_human
        if ending := self.ending:
            turn.refused, turn.superseded_by = ending.reason == "refused", ending.superseded_by
            if turn.refused:
                turn.acts = [f"{act.call.name} ({act.outcome})" for act in self.acts]
            turn.own_reply = ending.reply if ending.reply != turn.reply else None
        return turn

    @property
    def is_with_human(self) -> bool:
        return self.start.with_human or (self.with_human and self.completed)

    @property
    def at_rest(self) -> bool:
        """The run has ended or parked."""
        return self.phase == "ended" or self.park is not None

    @property
    def completed(self) -> bool:
        return self.ending is not None and self.ending.reason in ("end_turn", "max_turn_requests")

    @property
    def final(self) -> bool:
        """The outcome stands for good, and the turn belongs in the history."""
        return (
            self.completed
            or self.effects > 0
            or self.parks > 0
            or self.withdrew
            or bool(self.ending and self.ending.interrupted)
        )

    @property
    def progress(self) -> int:
        """A count that grows with each step that a recovery won't have to take again."""
        return (
            1
            + self.searches
            + self.agent_changes
            + self.compactions
            + self.iterations
            + self.tool_calls
            + self.parks
        )

    def pending(self, call_id: str) -> PendingCall:
        for pending in self.batch:
            if pending.checked.call.id == call_id:
                return pending
        raise LookupError(f"no call {call_id!r} is pending")
