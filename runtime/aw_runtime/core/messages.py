"""What the runtime says to a model, and what it expects back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol


@dataclass(slots=True)
class ToolCall:
    """A call to a tool. From a model, `args` may be JSON text. In a history it is always a dict."""

    id: str
    name: str
    args: Any


@dataclass(slots=True)
class Attachment:
    """A file that came with a user's message. `data` is there only in a model's request, and never for a `url`."""

    media_type: str
    name: str | None = None
    url: str | None = None
    object: str | None = None
    digest: str | None = None
    size: int = 0
    data: bytes | None = None
    read_from: str | None = None
    """The media type of the document that was sent, if this is its text."""


@dataclass(slots=True)
class Message:
    """An entry of a history.

    `reasoning` holds a provider's blocks, and `parts` the order and ids in which its answer came. Only the model
    that `origin` names reads them.
    """

    role: Literal["user", "assistant", "tool"]
    content: str
    tool_calls: tuple[ToolCall, ...] | None = None
    reasoning: tuple[dict[str, Any], ...] | None = None
    call_id: str | None = None
    name: str | None = None
    is_error: bool | None = None
    origin: str | None = None
    parts: tuple[dict[str, Any], ...] | None = None
    attachments: tuple[Attachment, ...] | None = None


@dataclass(frozen=True, slots=True)
class ToolSchema:
    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(slots=True)
class ModelRequest:
    """The request for a model call. A `before_model` hook may edit it.

    `step` counts the agent's calls in this turn or task, from 0. It is -1 for the call that summarises a history.
    """

    system_prompt: str
    messages: list[Message]
    tools: list[ToolSchema]
    output_schema: dict[str, Any] | None = None
    step: int = 0


@dataclass(slots=True)
class ModelAnswer:
    """A model's answer. An `after_model` hook may edit it, and set `skip_push` or `follow_up`.

    `tokens_in` includes the tokens that were read from the provider's cache, and those written to it.
    """

    text: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tokens_in: int = 0
    tokens_out: int = 0
    reasoning: tuple[dict[str, Any], ...] | None = None
    skip_push: bool = False
    follow_up: str | None = None
    stop: Literal["complete", "length", "refusal"] = "complete"
    tokens_cached: int = 0
    tokens_cache_written: int = 0
    estimated: bool = False
    parts: tuple[dict[str, Any], ...] | None = None


Cause = Literal["rate_limited", "unavailable", "credentials", "rejected"]
"""Why a provider gave no answer, as a response's `error.cause` has it."""


class ModelError(Exception):
    """A model call failed. Its text goes to the journal, never to the caller."""

    def __init__(self, detail: str, *, retryable: bool = False, retry_after: float | None = None) -> None:
        super().__init__(detail)
        self.retryable = retryable
        self.retry_after = retry_after

    @property
    def cause(self) -> Cause:
        return "unavailable" if self.retryable else "rejected"


class ContextTooLong(ModelError):
    """The request is more than the model can read. The call is made again with less of the history."""


class MaybeTooLong(ContextTooLong):
    """A server error that mentions the context. The error may pass, so later calls get the whole history again."""


class Overloaded(ModelError):
    """The provider is busy, which lasts longer than other passing faults."""


class RateLimited(Overloaded):
    """The key has made more calls, or used more tokens, than the provider allows for now."""

    @property
    def cause(self) -> Cause:
        return "rate_limited"


class BadCredentials(ModelError):
    """The key is missing or refused, or its account has no credit left."""

    @property
    def cause(self) -> Cause:
        return "credentials"


class BadRequest(ModelError):
    """The provider refuses this request, and may well take others."""


class BadFile(BadRequest):
    """The provider can't read one of the request's attachments."""


class FileTooLarge(BadFile):
    """An attachment is over one of the provider's limits."""


class Model(Protocol):
    async def complete(self, request: ModelRequest, on_text: Callable[[str], None] | None) -> ModelAnswer:
        """Make one attempt. If `on_text` is given, pass it the text as it arrives."""
