"""What a console knows of one run's live events."""

from bisect import bisect_left
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Self

from aw_serve.dispatch.narration import MODEL_STARTED, MODEL_TEXT, Narrator, Told
from aw_serve.queries.runs import Run

Event = dict[str, Any]


@dataclass(slots=True)
class RunView:
    """`told`, `about` and `shown` are a `Narrator`'s."""

    run_id: str
    told: list[Told] = field(default_factory=list)
    about: dict[str, Any] = field(default_factory=dict)
    shown: Collection[str] = ()
    text: str | None = None
    """The answer that is being written, and so isn't in the journal."""
    who: dict[str, str] = field(default_factory=dict)
    gone: bool = False
    """The run was erased, or was lost before it stored anything."""

    @classmethod
    def of(cls, run: Run) -> Self:
        view = cls(run.id)
        view.take_journal(run)
        return view

    @property
    def response(self) -> dict[str, Any] | None:
        """The run's outcome, while it is parked or once it has ended."""
        return self.told[-1].event.get("body") if self.told else None

    @property
    def has_ended(self) -> bool:
        return bool(self.response and not self.response["output"].get("parked"))

    @property
    def started(self) -> int:
        """In microseconds since the epoch."""
        return int(self.about.get("at", 0) * 1e6)

    def since(self, step: int, part: int) -> list[Told]:
        """The events from that place on, with those of the answer that is being written."""
        told = self.told[bisect_left(self.told, (step, part), key=lambda each: each[:2]) :]
        if self.text is not None and self.told and (next_step := self.told[-1].step + 1) >= step:
            about = {"run_id": self.run_id, **self.who}
            told.append(Told(next_step, MODEL_STARTED, {"type": "model.started", **about}))
            told.append(Told(next_step, MODEL_TEXT, {"type": "model.delta", "text": self.text, **about}))
        return told

    def take_journal(self, run: Run) -> None:
        narrator = Narrator(run.events)
        if not self._is_old_news(0, narrator.told):
            self._take_told(0, narrator.told)
            self.about, self.shown = narrator.about, narrator.shown

    def take_message(self, message: dict[str, Any]) -> bool:
        """Add what a replica has published. Returns False if an earlier message was missed."""
        first, told = message["first"], [Told(*each) for each in message.get("told", ())]
        if first > len(self.told):
            return False
        if self._is_old_news(first, told):
            return True
        self._take_told(first, told)
        self.about, self.shown = message.get("about", self.about), message.get("shown", self.shown)
        if not (answer := message.get("answer")):
            self.text = None
        elif answer["offset"] in (0, len(self.text or "")):
            self.text, self.who = (self.text or "")[: answer["offset"]] + answer["text"], answer["who"]
        else:
            return False
        return True

    def _is_old_news(self, first: int, told: list[Told]) -> bool:
        """A run's end never is, since a failover may have lost some of its steps."""
        return first + len(told) < len(self.told) and not RunView(self.run_id, told).has_ended

    def _take_told(self, first: int, told: list[Told]) -> None:
        if first + len(told) != len(self.told):
            self.text = None
        self.told[first:] = told
