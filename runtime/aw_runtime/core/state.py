"""What a journal's events add up to."""

from dataclasses import dataclass, field
from typing import Any, Literal

from aw_runtime.core.events import (
    CheckedCall,
    ErrorCode,
    Intended,
    Parked,
    Resumed,
    Retrieved,
    Started,
    StopReason,
    ToolEnded,
    Verdict,
)
from aw_runtime.core.history import Fitted, Summary, Transcript
from aw_runtime.core.messages import Message


@dataclass(slots=True)
class PendingCall:
    """A call of the current batch. Calls of one `wave` run together."""

    checked: CheckedCall
    wave: int
    needs_approval: bool = False
    approved: bool = False
    intended: bool = False
    intent: Intended | None = None
    """The latest, even if it was withdrawn or a person had the call retried."""
    outcome: ToolEnded | None = None
    decided: Resumed | None = None
    """The resume that approved it."""
    edited: bool = False
    waits_until: float | None = None

    @property
    def under_way(self) -> bool:
        """It has an effect, was begun, and hasn't been heard to return."""
        return self.intended and not self.outcome and self.waits_until is None

    @property
    def refused(self) -> bool:
        """Its tool is never to be called."""
        return bool(self.checked.error or (self.outcome and self.outcome.status == "blocked"))

    @property
    def shown(self) -> dict[str, Any]:
        """As a park or the trail names it."""
        call = self.checked.call
        return {"call_id": call.id, "name": call.name, "args": call.args}


@dataclass(slots=True)
class Ending:
    reason: StopReason
    reply: str = ""
    message: str | None = None
    transient: bool = False
    data: Any = None
    truncated: bool = False
    code: ErrorCode | None = None
    interrupted: bool = False
    ends_conversation: bool = False
    denial: Verdict | None = None


@dataclass(slots=True)
class State:
    start: Started
    last_at: float
    phase: Literal["new", "working", "ended"] = "new"
    messages: list[Message] = field(default_factory=list)
    summary: Summary | None = None
    fitted: Fitted | None = None
    trail: list[dict[str, Any]] = field(default_factory=list)
    batch: list[PendingCall] = field(default_factory=list)
    made: dict[bytes, int] = field(default_factory=dict)
    """By signature, how many calls of earlier batches weren't refused."""
    unsure: frozenset[str] = frozenset()
    """The writes that reported an error and may have happened. Another call to one needs approval."""
    unredacted: tuple[str, Any] | None = None
    """A new run's text and input, until they have been redacted. It is never stored."""
    retrieving: bool = False
    retrieved: Retrieved | None = None
    searches: int = 0
    last_word: ToolEnded | None = None
    """A result that is to be the reply, and that the guardrails have yet to see."""
    troubled: bool = False
    """A call has failed, or was blocked."""
    compacting: bool = False
    compactions: int = 0
    follow_up: str | None = None
    park: Parked | None = None
    ending: Ending | None = None
    detail: str | None = None
    """Of the latest failure."""
    extensions: dict[str, int | float] = field(default_factory=dict)
    iterations: int = 0
    tool_calls: int = 0
    tokens_in: int = 0
    tokens_out: int = 0
    tokens_cached: int = 0
    estimated: bool = False
    cost_usd: float | None = None
    elapsed: float = 0
    parks: int = 0
    effects: int = 0
    """Calls begun to tools that aren't reads."""
    writes: int = 0
    secret: str | None = None
    resumed_at: float = 0

    @property
    def in_doubt(self) -> PendingCall | None:
        """The write that was begun and has no outcome."""
        for pending in self.batch:
            if pending.under_way and pending.checked.effect == "write":
                return pending
        return None

    @property
    def waiting(self) -> list[PendingCall]:
        """The calls whose results are to come, the first to time out first."""
        found = [pending for pending in self.batch if pending.waits_until is not None and not pending.outcome]
        return sorted(found, key=lambda pending: pending.waits_until or 0)

    @property
    def conversational(self) -> bool:
        """A side turn can't end the conversation: its flow would move on from a run that is still parked."""
        start = self.start
        asked = isinstance(start.input, dict) and start.input.get("conversational") is True
        return bool(asked or start.spec.conversational) and not start.beside

    @property
    def takes_side_turns(self) -> bool:
        chosen = self.start.spec.on_text_while_parked
        return chosen == "side_turn" if chosen else bool(self.waiting)

    @property
    def transcript(self) -> Transcript:
        """The turn as the history keeps it."""
        turn = Transcript(self.messages)
        turn.summary, turn.fitted, turn.run_id = self.summary, self.fitted, self.start.run_id
        if self.start.beside:
            turn.side = True
        if ending := self.ending:
            turn.refused = ending.code == "refused" or None
            turn.own_reply = ending.reply if ending.reply != turn.reply else None
        return turn

    @property
    def at_rest(self) -> bool:
        """Ended or parked."""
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
            or bool(self.ending and self.ending.interrupted)
        )

    @property
    def progress(self) -> int:
        """Grows with each step that a recovery won't have to take again."""
        return 1 + self.searches + self.compactions + self.iterations + self.tool_calls + self.parks

    def pending(self, call_id: str) -> PendingCall:
        for pending in self.batch:
            if pending.checked.call.id == call_id:
                return pending
        raise LookupError(f"no call {call_id!r} is pending")
