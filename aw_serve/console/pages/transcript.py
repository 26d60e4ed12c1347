"""A conversation as the pages draw it: the turns of `/v1/conversation`, with what only staff may see."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any

from fastapi import Query

from aw_runtime.core.events import Answered
from aw_runtime.core.keys import user_id_of
from aw_runtime.core.result import error_of
from aw_serve.console import conversations
from aw_serve.console.backend import Backend
from aw_serve.console.pages.cards import Card
from aw_serve.console.streams.view import RunView
from aw_serve.console.users import User
from aw_serve.queries.inbox import needs_person
from aw_serve.queries.runs import Run
from aw_serve.queries.versions import feedback_if_at_hand
from aw_serve.sessions.queries import is_with_a_person

PAGE = 50
Turns = Annotated[int, Query(ge=1, le=2000)]


@dataclass(frozen=True, slots=True)
class DrawnTurn:
    shown: dict[str, Any]
    run: Run | None
    """None unless the turn has a journal."""
    started: float | None
    card: Card | None

    @property
    def answers(self) -> int:
        """How many of the model's answers are stored. The page's script draws the one after those."""
        return sum(isinstance(event, Answered) for event in self.run.events) if self.run else 0

    @property
    def awaited(self) -> str | None:
        return error_of(self.run.state) if self.run and self.run.state and "parked" in self.shown else None

    @property
    def to_confirm(self) -> list[dict[str, Any]]:
        calls = self.shown.get("parked", {}).get("calls", ())
        return [call for call in calls if call.get("approval", {}).get("by") == "customer"]

    def picture(self, number: int) -> bool:
        file = self.run.state.start.attachments[number - 1] if self.run and self.run.state else None
        return bool(file and not file.url and file.media_type in conversations.PICTURES)


@dataclass(frozen=True, slots=True)
class Transcript:
    turns: list[DrawnTurn]
    has_earlier: bool
    with_human: bool = False
    takes_feedback: bool = False
    feedback: dict[str, list[dict[str, Any]]] = field(default_factory=dict)

    @property
    def after(self) -> int:
        """The event id from which the session's stream has all that is still to be drawn."""
        open_turns = [turn.started for turn in self.turns if turn.started and turn.shown["state"] != "ended"]
        last = max((turn.started or 0 for turn in self.turns), default=0)
        return math.floor(min(open_turns) * 1e6) - 1 if open_turns else math.floor(last * 1e6)

    @property
    def agent(self) -> str:
        """The agent that the last message named."""
        return next((turn.run.agent for turn in reversed(self.turns) if turn.run), "")

    @property
    def user_id(self) -> str | None:
        states = (turn.run.state for turn in reversed(self.turns) if turn.run and turn.run.state)
        return next(filter(None, (user_id_of(state.start.input) for state in states)), None)


async def read_transcript(backend: Backend, user: User, session: str, count: int) -> Transcript:
    turns, earlier = await conversations.read_turns(backend, user, session, count)
    return Transcript(
        [_drawn(user, turn) for turn in turns],
        earlier is not None,
        await is_with_a_person(backend.stores, session),
        bool(backend.stores.record),
        await feedback_if_at_hand(backend.stores, [turn.id for turn in turns if isinstance(turn, Run)]),
    )


def _drawn(user: User, turn: conversations.AnyTurn) -> DrawnTurn:
    run = turn if isinstance(turn, Run) and turn.state else None
    started = turn.about["at"] if isinstance(turn, RunView) else run.started if run else None
    card = Card(run, user, [], []) if run and needs_person(run) and user.may("oversee") else None
    return DrawnTurn(conversations.shown_to(user, turn), run, started, card)
