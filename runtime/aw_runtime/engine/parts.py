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


class Memory(Protocol):
    """A session's notes, and its user's facts."""

    async def remember(self, key: str, value: str) -> bool:
        """False if there is no room for another key."""

    async def recall(self, key: str) -> str | None: ...

    async def save_fact(self, fact: str) -> None: ...

    async def facts(self) -> list[str]:
        """Newest first."""


class Knowledge(Protocol):
    by_tool: bool
    """Its passages are a tool's result, and not the pack's own text."""

    async def search(self, query: str, count: int, context: ToolContext) -> tuple[list[Passage], str | None]:
        """The best first, and what went wrong if it could do only part of the search."""

    async def warm(self) -> str | None:
        """Returns what keeps part of the search from working, for now."""

    async def aclose(self) -> None: ...
