"""A session's earlier turns, and the part of them that a model call is shown."""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import InitVar, dataclass, field, replace
from typing import Any, Literal

from pydantic_core import to_json

from aw_runtime.core.media import TEXT_TYPES
from aw_runtime.core.messages import Message
from aw_runtime.core.spec import Limits

BYTES_PER_TOKEN = 4
FEWEST_CHARS = 200
"""No result is cut shorter than this to fit the context."""
_MOST_EARLIER_CHARS = 1000
NOT_SHOWN = "(A message that can't be shown.)"
_TOKENS_FOR_A_FILE = 1500
_SUMMARY = "This is a summary of our conversation before the messages that follow:\n\n"
_NOTED = "Understood."
_PERSON_SAYS = "(A member of our staff has the conversation, and wrote the next reply.)"
_HANDED_BACK = "(Our member of staff has handed the conversation back to you.)"


@dataclass(frozen=True, slots=True)
class Summary:
    """A summary of all the turns before the turn that holds it, except the last `keeps` of them."""

    text: str
    keeps: int


@dataclass(frozen=True, slots=True)
class Fitted:
    """How much fitted in a model's context after it refused a longer request. `turns` counts earlier turns."""

    origin: str
    turns: int
    result_chars: int | None = None
    """The most characters that the model was shown of each of this turn's results, if they had to be shortened."""


@dataclass(frozen=True, slots=True)
class StaffAct:
    """What a member of staff does in a conversation."""

    kind: Literal["take_over", "say", "hand_back"]
    by: str


@dataclass(eq=False, repr=False)
class Transcript(list[Message]):
    """A turn's messages, and what the turn found out about the history before it."""

    messages: InitVar[Iterable[Message]] = ()
    summary: Summary | None = None
    fitted: Fitted | None = None
    refused: bool = False
    run_id: str | None = None
    side: bool = False
    """The turn was answered while an earlier run was parked, and so comes before that run in the history."""
    own_reply: str | None = None
    """The turn's reply, if that isn't its last message."""
    handed: dict[str, str] = field(default_factory=dict)
    """The session's handoffs as the turn left them. Each turn carries them on, so only the last turn is needed."""
    acts: list[str] = field(default_factory=list)
    """For a refused turn, its sub-agents' calls that had effects, or may have."""
    unsettled: dict[str, str] = field(default_factory=dict)
    """The session's calls whose outcome is unknown. Each turn carries them on, as it does `handed`."""
    superseded_by: str | None = None
    """The dispatch whose message ended this turn while it was parked."""
    user: str | None = None
    """A digest of who asked, as in the run's first event."""
    agent: str | None = None
    """The agent that the request named."""
    parked: bool = False
    with_human: bool = False
    """The turn left the conversation with a person. See `is_with_human`."""
    act: StaffAct | None = None
    """Set if the turn is a member of staff's. Its user's message is then empty."""

    def __post_init__(self, messages: Iterable[Message]) -> None:
        self.extend(messages)

    @property
    def reply(self) -> str:
        if self.own_reply is not None:
            return self.own_reply
        return self[-1].content if self and self[-1].role == "assistant" else ""

    @property
    def shown(self) -> list[Message]:
        """The messages that later turns show the model.

        A refused turn would make the provider refuse each later turn too, so it becomes a note of the calls that it
        made.
        """
        if self.act:
            notes = {"say": (_PERSON_SAYS, self.reply), "hand_back": (_HANDED_BACK, _NOTED)}.get(
                self.act.kind
            )
            return [Message("user", notes[0]), Message("assistant", notes[1])] if notes else []
        if not self.refused:
            return self
        calls = (
            f"{m.name} ({'failed or not run' if m.is_error else 'done'})" for m in self if m.role == "tool"
        )
        note = f"I stopped before replying. My tool calls were: {', '.join(calls) or 'none'}."
        note += f" The agents that I asked called: {', '.join(self.acts)}." if self.acts else ""
        return [Message("user", NOT_SHOWN), Message("assistant", note)]


def given_turn(user: str, reply: str) -> Transcript:
    """A turn that took place elsewhere."""
    return Transcript(
        [Message("user", user), Message("assistant", reply)] if reply else [Message("user", user)]
    )


History = Sequence[Transcript]
"""A session's turns, oldest first."""


def is_with_human(history: History) -> bool:
    """Whether a person has the conversation. A run that was parked joins the history late, after its side turns."""
    if len(history) > 1 and history[-1].parked and history[-2].side and history[-2].with_human:
        return True
    return bool(history) and history[-1].with_human


def tokens(value: Any) -> int:
    """Estimate the tokens in a value's JSON."""
    return len(to_json(value, exclude_none=True)) // BYTES_PER_TOKEN


def tokens_of(text: str) -> int:
    return len(text.encode()) // BYTES_PER_TOKEN


def tokens_in(messages: Sequence[Message]) -> int:
    """Estimate the tokens in messages and their attachments."""
    files = [file for message in messages for file in message.attachments or ()]
    bare = tokens([replace(message, attachments=None) for message in messages])
    return bare + sum(
        f.size // BYTES_PER_TOKEN if f.media_type in TEXT_TYPES else _TOKENS_FOR_A_FILE for f in files
    )


def longest_result(messages: Iterable[Message]) -> int:
    return max((len(message.content) for message in messages if message.role == "tool"), default=0)


def with_results_cut(messages: Iterable[Message], chars: int) -> list[Message]:
    return [
        replace(m, content=_without_middle(m.content, chars)) if m.role == "tool" else m for m in messages
    ]


def _without_middle(text: str, chars: int) -> str:
    """Cut the middle out of a result. Its end stays, since notes such as an approver's edit are there."""
    note = f"\n[cut to fit the context: {chars} of {len(text)} characters shown]\n"
    tail = chars // 3
    return text if len(text) <= chars + len(note) else text[: chars - tail] + note + text[-tail:]


def with_earlier_results_cut(history: History, own: Fitted | None, origin: str) -> History:
    """Shorten the results in the history, up to the last turn in which this model had no room for them."""
    for later, fitted in enumerate([own, *(turn.fitted for turn in reversed(history))]):
        if fitted and fitted.result_chars and fitted.origin == origin:
            count = len(history) - max(0, later - 1)
            return [*Window(None, history[:count]).brief(fitted.result_chars).turns, *history[count:]]
    return history


def how_many_fit(turns: Iterable[Transcript], room: int) -> int:
    """How many of the turns, taken in the order given, fit in `room` tokens."""
    count = 0
    for turn in turns:
        if (room := room - tokens_in(turn)) < 0:
            break
        count += 1
    return count


@dataclass(slots=True)
class Window:
    """Whole turns up to the present one, and perhaps a summary of those before them."""

    summary: str | None
    turns: History

    @property
    def messages(self) -> list[Message]:
        messages: list[Message] = []
        if self.summary is not None:
            messages += Message("user", _SUMMARY + self.summary), Message("assistant", _NOTED)
        for turn in self.turns:
            messages += turn.shown
        return messages

    def newest(self, count: int) -> "Window":
        return (
            self if count >= len(self.turns) else Window(self.summary, self.turns[len(self.turns) - count :])
        )

    def within(self, room: int) -> "Window":
        """The newest turns that come to no more than this many tokens, with the summary."""
        return self.newest(how_many_fit(reversed(self.turns), room - tokens_of(self.summary or "")))

    def brief(self, own_chars: int) -> "Window":
        """The window with its results cut shorter than the present turn's, which get `own_chars` each."""
        turns = [*map(copy, self.turns)]
        for turn in turns:
            turn[:] = with_results_cut(turn, max(FEWEST_CHARS, min(own_chars // 4, _MOST_EARLIER_CHARS)))
        return Window(self.summary, turns)

    def halved(self) -> "Window | None":
        """A window of about half the size, or None if it is empty. The newest turn goes late, and the summary last."""
        if len(self.turns) > 1:
            half = how_many_fit(reversed(self.turns), sum(map(tokens_in, self.turns)) // 2)
            return self.newest(max(1, min(half, len(self.turns) - 1)))
        if self.turns:
            return self.newest(0)
        return None if self.summary is None else Window(None, [])


def since_summary(history: History, own: Summary | None = None) -> Window:
    """The latest summary, which may be the present turn's `own`, and every turn that it doesn't stand for."""
    summary = Summary(own.text, own.keeps + _side_turns(history)) if own else _latest_summary(history)
    return Window(summary.text, history).newest(summary.keeps) if summary else Window(None, history)


def _latest_summary(history: History) -> Summary | None:
    """The history's latest summary, with `keeps` counted back from the present turn."""
    for later, turn in enumerate(reversed(history), 1):
        if turn.summary:
            return Summary(turn.summary.text, turn.summary.keeps + _side_turns(history[:-later]) + later)
    return None


def _side_turns(before: History) -> int:
    """How many side turns end these turns. They came between a run's summary and that run's end."""
    return next((count for count, turn in enumerate(reversed(before)) if not turn.side), len(before))


def needs_summary(history: History, limits: Limits) -> bool:
    if not limits.compact_at_tokens:
        return False
    window = since_summary(history)
    return len(window.newest(limits.max_history_turns).within(limits.compact_at_tokens).turns) < len(
        window.turns
    )


def turns_to_load(limits: Limits) -> int:
    """How many turns to load: at least two, for `is_with_human`, and one extra to tell if a summary is due."""
    return max(2, limits.max_history_turns + bool(limits.compact_at_tokens))


def lacks_turns(loaded: History, limits: Limits) -> bool:
    """Whether there may be turns before these that no summary stands for."""
    if not limits.compact_at_tokens or len(loaded) < turns_to_load(limits):
        return False
    summary = _latest_summary(loaded)
    return summary is None or summary.keeps > len(loaded)


def turns_that_fit(history: History, own: Fitted | None, origin: str) -> int:
    """How many of the latest turns to show this model.

    Turns that it once had no room for stay out, so that it seldom refuses and requests keep their cached prefix.
    """
    if own and own.origin == origin:
        return own.turns
    for later, turn in enumerate(reversed(history), 1):
        if turn.fitted and turn.fitted.origin == origin:
            return later + turn.fitted.turns
    return len(history)
