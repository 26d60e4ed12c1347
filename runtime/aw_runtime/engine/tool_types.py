"""What a tool is given, and what it may return or raise."""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

MAX_WAIT_SECONDS = 90 * 86_400
IN_EVAL = ContextVar("in_eval", default=False)


def in_eval() -> bool:
    """Whether the code that asks is run by an eval. A hook or a `lifespan` can then leave out what has an effect."""
    return IN_EVAL.get()


@dataclass(frozen=True, slots=True)
class Approved:
    """`by` and `reason` are of the last approval, and `approved_by` names everyone who gave one."""

    by: str | None = None
    reason: str | None = None
    approved_by: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Wait:
    """Returned by a tool whose result comes later, under `ctx.wait_token`.

    After `timeout` seconds the result is `{"timed_out": true}`.
    """

    timeout: float

    def __post_init__(self) -> None:
        if type(self.timeout) not in (int, float) or not 0 <= self.timeout <= MAX_WAIT_SECONDS:
            raise ValueError("Wait: timeout must be a number of seconds, from 0 to 90 days")


@dataclass(slots=True, kw_only=True)
class ToolContext:
    """Given to middleware, to approval rules, and to a tool that has a parameter of this type."""

    tenant: str = "default"
    env: str = "default"
    session_id: str = ""
    run_id: str = ""
    agent: str = ""
    """The id of the agent that is at work."""
    user_id: str | None = None
    """`input.user_id`. For a customer who calls the console directly, it is the `sub` of their token."""
    input: Any = None
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The request's. Only a tool gets them, and only until the run parks."""
    deps: Any = None
    idempotency_key: str = ""
    approval: Approved | None = None
    """Set if a person approved this call."""
    wait_token: str = field(default="", repr=False)
    config: Any = None
    """A guardrail's `config`, from the agent file."""


class ToolError(Exception):
    """Raised by a tool to say that nothing happened. Its text goes to the model."""


class UnsureError(ToolError):
    """The tool reported an error, which doesn't tell whether it had acted."""
