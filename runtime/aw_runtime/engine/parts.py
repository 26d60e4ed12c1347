"""The optional parts of an agent, as the engine sees them. `guards/` and `retrieval/` make them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, Self

from aw_runtime.core.events import Passage
from aw_runtime.engine.tool_types import ToolContext

MAX_NOTES, MAX_FACTS = 100, 500


@dataclass(frozen=True, slots=True)
class Guardrail:
    """A guardrail's hook for one direction."""

    cap_id: str
    hook: Callable[..., Any]
    enforced: bool
    config: Any


class Redactor(Protocol):
    streams: bool
    """The redactor has only built-in kinds, and so can work on text that is still arriving."""

    async def redact(self, value: Any) -> Any:
        """A redacted copy of plain JSON. A user's redacting function may raise anything."""

    def joined(self, other: Self) -> Self:
        """A redactor that does what both do, and nothing twice."""

    def mask(self, text: str) -> str:
        """Redact text by the built-in kinds alone."""

    def stream(self) -> Callable[[str], str]:
        """A function that takes each piece of a text, and returns what is safe to send so far."""


@dataclass(frozen=True, slots=True)
class Query:
    """What a search goes by: the user's message, and what was said before it, the newest first."""

    message: str
    earlier: tuple[str, ...] = ()

    @property
    def texts(self) -> list[str]:
        """The queries for a search that takes plain text: the conversation's end, and then the message alone."""
        return [*dict.fromkeys(["\n".join([*reversed(self.earlier[:3]), self.message]), self.message])]


@dataclass(frozen=True, slots=True)
class Fact:
    text: str
    saved: str
    """The day, in ISO 8601 and UTC."""


class Memory(Protocol):
    """A session's notes, and its user's facts."""

    async def remember(self, key: str, value: str) -> bool:
        """Store a note. Returns False if there is no room for another key."""

    async def recall(self, key: str) -> str | None: ...

    async def change_facts(self, drop: list[str], save: str | None) -> None:
        """Drop some facts and save one, atomically. Saving a fact that is already there makes it the newest."""

    async def facts(self) -> list[Fact]:
        """The user's facts, newest first."""


class Knowledge(Protocol):
    by_tool: bool
    """The passages come from a tool, and not from the pack's own text."""

    async def search(
        self, query: Query, count: int, context: ToolContext
    ) -> tuple[list[Passage], str | None]:
        """The passages, best first, and what went wrong if only part of the search worked."""

    async def warm(self) -> str | None:
        """Prepare to search. Returns what keeps part of the search from working for now, if anything does."""

    async def aclose(self) -> None: ...
