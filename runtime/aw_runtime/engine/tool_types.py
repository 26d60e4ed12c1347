"""What a tool is given, and what it may raise."""

from dataclasses import dataclass
from typing import Any


@dataclass(slots=True, kw_only=True)
class ToolContext:
    """Given to middleware, to approval rules, and to a tool that has a parameter of this type."""

    tenant: str = "default"
    env: str = "default"
    session_id: str = ""
    run_id: str = ""
    input: Any = None
    deps: Any = None
    idempotency_key: str = ""


class ToolError(Exception):
    """Raised by a tool to say that nothing happened. Its text goes to the model."""


class UnsureError(ToolError):
    """The tool reported an error, which doesn't tell whether it had acted."""
