"""The API's request and response bodies, as `/openapi.json` describes them."""

from enum import StrEnum
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from aw_bridge.protocol import requests
from aw_bridge.protocol.requests import MAX_EARLIER_TURNS, MAX_ID, NAME, EarlierTurn, read_session_id
from aw_bridge.protocol.responses import Error, HistoryTurn, Park, Source, Usage
from aw_ledger.run_lists import Place
from aw_serve.queries.runs import Phase
from aw_serve.record.values import OUTCOMES


def _fits(text: str) -> str:
    if len(text.encode()) > MAX_ID:
        raise ValueError(f"it is over {MAX_ID} bytes")
    return text


Name = Annotated[str, Field(pattern=f"^{NAME.pattern.decode()}$")]
Id = Annotated[str, Field(min_length=1, max_length=MAX_ID), AfterValidator(_fits)]
SessionId = Annotated[
    Id,
    BeforeValidator(
        lambda given: str(given) if type(given) is int else given, json_schema_input_type=Id | int
    ),
]
Secrets = Annotated[
    requests.Secrets | None, Field(repr=False, description="For `ctx.secrets`. They aren't kept.")
]
Outcome = StrEnum("Outcome", OUTCOMES)  # type: ignore[misc]
Cursor = Annotated[str, Field(pattern=r"^[0-9]{1,12}(\.[0-9]{1,20})?_[0-9a-z-]{1,64}$")]


def cursor_of(place: Place | None) -> str | None:
    return f"{place.at!r}_{place.run_id}" if place else None


def place_of(cursor: str) -> Place:
    at, _, run_id = cursor.partition("_")
    return Place(float(at), run_id)


class _StrictBody(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Scoped(_StrictBody):
    tenant: Name | None = None
    env: Name | None = None


class Attachment(_StrictBody):
    """A file, given by one of `data` (base64), `url` and `object`."""

    media_type: str
    name: str | None = None
    data: str | None = None
    url: str | None = None
    object: str | None = None


class Turn(Scoped):
    agent: Id
    text: str = Field("", description="Required, unless there are attachments. It may be empty.")
    session: SessionId | None = Field(
        None, description="The conversation to continue. Default: one of its own."
    )
    input: dict[str, Any] | None = Field(None, description="More fields, for tools to read.")
    attachments: list[Attachment] | None = None
    history: list[EarlierTurn] | None = Field(
        None, max_length=MAX_EARLIER_TURNS, description="Begins a session that has no turns."
    )
    secrets: Secrets = None
    timeout: float = Field(120, ge=0.1, le=3600, description="The turn's deadline, in seconds.")

    @model_validator(mode="after")
    def _has_a_message(self) -> Self:
        if not ("text" in self.model_fields_set or self.attachments or "attachments" in (self.input or {})):
            raise ValueError("give `text`")
        if self.attachments and "attachments" in (self.input or {}):
            raise ValueError("give `attachments` here or in `input`, not in both")
        return self

    @model_validator(mode="after")
    def _names_its_session(self) -> Self:
        named = read_session_id(self.input)
        self.session = self.session or named or None
        return self


class Resume(BaseModel):
    """Give whichever of `approve`, `extend` and `resolve` the park asks for. Other fields are recorded."""

    model_config = ConfigDict(extra="allow", strict=True)

    park_id: Id
    approve: bool | dict[str, bool] | None = None
    edit: dict[str, dict[str, Any]] | None = Field(None, description="{call_id: {argument: value}}")
    reason: str | None = None
    extend: dict[str, int | float] | None = Field(None, description="{budget: amount}")
    resolve: dict[str, Any] | None = Field(None, description='{"result": ...} or {"retry": true}')
    as_customer: bool = Field(False, description="A `caller` passes on its customer's own confirmation.")
    secrets: Secrets = None


class Act(Scoped):
    session: SessionId | None = None
    text: str | None = Field(None, description="For `say`.")


class Feedback(BaseModel):
    model_config = ConfigDict(extra="forbid")

    score: Annotated[float, Field(ge=0, le=1, strict=True)]
    comment: Annotated[str, Field(max_length=4000)] | None = None


class Forget(Scoped):
    session: SessionId | None = None
    user_id: Id | int | None = Field(None, description="Whose sessions and saved facts to erase.")


class Completion(BaseModel):
    """A waiting call's outcome: either `result` or `error`. Other fields are ignored."""

    result: Any = None
    error: Any = None

    @model_validator(mode="after")
    def _has_result_or_error(self) -> Self:
        if "result" not in self.model_fields_set if self.error is None else self.result is not None:
            raise ValueError("give either `result` or `error`")
        return self


class Retry(_StrictBody):
    force: bool = Field(False, description="Send it even though that may repeat a write.")


class Failure(BaseModel):
    ok: Literal[False]
    error: Error


class Accepted(BaseModel):
    accepted: Literal[True] = True


class Cancelled(BaseModel):
    cancelled: Literal[True] = True


class RunSummary(BaseModel):
    """A run. Only the first few fields are present until it calls a tool or ends."""

    run_id: str
    state: Phase
    status: str
    tenant: str = ""
    env: str = ""
    agent: str = ""
    started: str = ""
    session_id: str = ""
    usage: Usage | None = None
    parked: Park | None = None
    beside: str = ""
    handled_by: str = ""
    version: str = ""
    versions: list[str] = Field([], description="Present if the run was carried on under another version.")


class RunDetail(RunSummary):
    events: list[dict[str, Any]]
    feedback: list[dict[str, Any]] = []


class RunPage(BaseModel):
    runs: list[RunSummary]
    next: str | None = Field(
        description="Pass it as `cursor`. A page may be short, or empty, and still have one."
    )


class History(BaseModel):
    turns: list[HistoryTurn]


class SessionSummary(BaseModel):
    session: str
    tenant: str
    env: str
    user_id: str | None
    agent: str
    title: str
    last_at: str
    turns: int
    state: Literal["idle", "running", "parked"]
    with_human: bool = False
    cost_usd: float | None
    cost_partial: bool = False


class SessionPage(BaseModel):
    sessions: list[SessionSummary]
    next: str | None = Field(description="Pass it as `cursor`.")


class ConversationTurn(BaseModel):
    """A turn whose journal is no longer kept has no `at`, `agent` or `outcome`."""

    run_id: str | None
    at: str | None
    agent: str | None
    state: Phase
    outcome: str | None
    message_id: str = Field("", description="The dispatch id of the user's message, if it had one.")
    parked: Park | None = None
    sources: list[Source] = []
    items: list[dict[str, Any]] = Field(
        description="Each has a `kind`: user, agent, tool, handoff, decision, error or person."
    )


class Prompt(BaseModel):
    step: int
    steps: int = Field(description="How many model calls the run has made.")
    system_prompt: str
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]


class Conversation(BaseModel):
    turns: list[ConversationTurn]
    before: str | None = Field(description="Pass it as `before`, for the earlier turns.")
