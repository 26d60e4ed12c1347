"""The optional parts of an agent, as the engine sees them. `guards/` and `retrieval/` make them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, Self

from aw_runtime.core.events import Passage
from aw_runtime.engine.tool_types import ToolContext

MAX_NOTES, MAX_FACTS = 100, 500


@dataclass(frozen=True, slots=True)
class Guardrail:
    """One guardrail's hook for one direction."""

    cap_id: str
    hook: Callable[..., Any]
    enforced: bool
    config: Any


class Redactor(Protocol):
    streams: bool
    """It has only built-in kinds, and so can work on text that is still arriving."""

    async def redact(self, value: Any) -> Any:
        """A copy of plain JSON. A function of the user's may raise anything."""

    def joined(self, other: Self) -> Self:
        """One that does what both do, and nothing twice."""

    def mask(self, text: str) -> str:
        """By the built-in kinds alone."""

    def stream(self) -> Callable[[str], str]:
        """Takes each piece of a text, and gives what is safe to send by now."""


@dataclass(frozen=True, slots=True)
class Query:
    """What a search goes by: the user's message, and what was said before it, the newest first."""

    message: str
    earlier: tuple[str, ...] = ()

    @property
    def texts(self) -> list[str]:
        """For a search that takes only a text: the conversation's end, and then the message alone."""
        return [*dict.fromkeys(["\n".join([*reversed(self.earlier[:3]), self.message]), self.message])]


@dataclass(frozen=True, slots=True)
class Fact:
    text: str
    saved: str
    """The day, in ISO 8601 and UTC."""


class Memory(Protocol):
    """A session's notes, and its user's facts."""

    async def remember(self, key: str, value: str) -> bool:
        """False if there is no room for another key."""

    async def recall(self, key: str) -> str | None: ...

    async def change_facts(self, drop: list[str], save: str | None) -> None:
        """Both at once. A fact that is there already becomes the newest."""

    async def facts(self) -> list[Fact]:
        """Newest first."""


class Knowledge(Protocol):
    by_tool: bool
    """Its passages are a tool's result, and not the pack's own text."""

    async def search(
        self, query: Query, count: int, context: ToolContext
    ) -> tuple[list[Passage], str | None]:
        """The best first, and what went wrong if it could do only part of the search."""

    async def warm(self) -> str | None:
        """Returns what keeps part of the search from working, for now."""

    async def aclose(self) -> None: ...
