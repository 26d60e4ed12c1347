"""The part of an agent that is plain data. A run's first event holds a copy, so it has no secret."""

from collections.abc import Callable
from hashlib import blake2b
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from aw_digits import write
from aw_runtime.core.features import GuardrailRef, KnowledgeSpec, MemorySpec, unless_empty
from aw_runtime.core.media import MEDIA_TYPES, matching
from aw_runtime.core.strict import BaseUrl, Count, KeyVariable, Natural, NonNegative, Positive, Strict

Effect = Literal["read", "idempotent", "write"]

MAX_PARK_SECONDS = 400 * 86_400


class ScriptedCall(Strict):
    name: str
    args: JsonValue = {}
    id: str = ""

    @field_validator("args", mode="wrap")
    @classmethod
    def _keeps_digits(cls, given: Any, check: Callable[[Any], JsonValue]) -> JsonValue:
        """Arguments with a number such as 19.90 become JSON text, as a provider sends them."""
        args, (text, has_digits) = check(given), write(given)
        return text.decode() if has_digits else args


class ScriptedAnswer(Strict):
    text: str = ""
    """What the model says. An entry may be just this."""
    tool_calls: list[ScriptedCall] = []
    """The calls that it asks for, each with `name` and `args`."""
    delay: NonNegative = 0
    """Seconds before it answers."""
    tokens_in: Natural = 0
    """The usage that it reports."""
    tokens_out: Natural = 0
    """The usage that it reports."""
    tokens_cached: Natural | None = None
    """The part of `tokens_in` that it reports as cached."""
    reasoning: str | None = None
    """A block of reasoning."""
    stop: Literal["length", "refusal"] | None = None
    """Makes it an answer that was cut off, or a refusal."""

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, entry: Any) -> Any:
        return {"text": entry} if isinstance(entry, str) else entry


class Llm(Strict):
    provider: str
    """`openai` (compatible servers too), `anthropic`, `mock`, or the name of another Pydantic AI provider. If that
    needs an extra, the error names it."""
    model: str = ""
    """The provider's name for the model."""
    base_url: BaseUrl | None = None
    """The provider's address, with no password or query. Default: the provider's variable, such as
    `OPENAI_BASE_URL`, or else `GREENTIC_LLM_BASE_URL`."""
    api_key_env: KeyVariable | None = None
    """The variable that holds the key. Default: the key that was set for the address. A server of your own needs
    none."""
    credential_ref: str | None = None
    """The name of the file that holds each tenant's own key."""
    max_tokens: Count | None = None
    """The longest answer. Default: 8192 for `anthropic` without `reasoning`, and on `bedrock` for the Claude models
    that would otherwise be asked for their maximum. There `reasoning` adds 1,024 to 32,768 by its level."""
    temperature: NonNegative | None = None
    """Passed on to the provider."""
    reasoning: bool | Literal["minimal", "low", "medium", "high", "xhigh"] | None = None
    """How much the model reasons. Its reasoning is kept and sent back to the provider, but never to the caller."""
    script: Annotated[list[ScriptedAnswer], Field(min_length=1)] | None = None
    """For `mock`: the Nth model call of each turn gets the Nth entry, and the last entry repeats. A call for a
    summary gets the last entry."""
    timeout: Annotated[float, Field(gt=0, le=604_800)] | None = None
    """Seconds for one attempt, or for one silence in a stream. Default: half of the turn's remaining time if there
    is another model that isn't known to fail, and otherwise all of it. A default under 1 s doesn't count against
    the endpoint."""
    cache: bool = True
    """`false` stops asking for prompt caching."""
    fallbacks: Annotated[list["Llm"], Field(max_length=8)] | None = None
    """Up to 8 models to try when this one fails. Each is a whole `llm`, with no fallbacks of its own."""

    @property
    def origin(self) -> str:
        """A short id for the model, since no model can read another's reasoning."""
        return blake2b(repr((self.provider, self.model, self.base_url)).encode(), digest_size=4).hexdigest()

    @property
    def has_credentials(self) -> bool:
        return any(llm.credential_ref for llm in self.chain)

    @property
    def chain(self) -> list["Llm"]:
        """This model, and then its fallbacks."""
        return [self, *(self.fallbacks or ())]

    @field_validator("provider")
    @classmethod
    def _in_lower_case(cls, provider: str) -> str:
        return provider.strip().lower()

    @field_validator("fallbacks")
    @classmethod
    def _is_flat(cls, fallbacks: list["Llm"] | None) -> list["Llm"] | None:
        if any(fallback.fallbacks for fallback in fallbacks or ()):
            raise ValueError("a fallback has no fallbacks of its own; list them all here, in order")
        return fallbacks

    @field_validator("credential_ref")
    @classmethod
    def _names_a_file(cls, ref: str | None) -> str | None:
        if ref and ref.startswith("."):
            raise ValueError("write the name of the key's file, which can't start with a dot")
        return ref or None

    @model_validator(mode="after")
    def _names_a_model(self) -> Self:
        if self.provider != "mock" and not self.model:
            raise ValueError(
                f"add `model`, or check the provider's name: `{self.provider}` isn't `mock`, which needs none"
            )
        return self


def about_model(fault: ValueError | str, place: int) -> str:
    """Reword a fault in `llm` to name the fallback that it is in. `place` is the model's index in the chain."""
    return str(fault).replace("llm", f"llm.fallbacks[{place - 1}]", 1) if place else str(fault)


class Limits(Strict):
    max_iter: Count = 30
    """Model calls in a turn. Tools that the last call asks for aren't run."""
    timeout: Annotated[float, Field(gt=0, le=604_800)] = 120
    """Seconds for the turn, counted afresh after a crash or a park. Waits for a provider or an absent Redis don't
    count. It never cuts a `write` short."""
    provider_wait: Annotated[float, Field(ge=0, le=604_800)] = 120
    """Seconds for which turns wait out a provider's outage. With 0 they don't wait."""
    max_history_turns: Natural = 20
    """Earlier turns that the model sees. The ledger keeps 1,000 at most."""
    llm_retry_attempts: Natural = 3
    """All attempts at a call that fails alone, for each model."""
    llm_retry_backoff: NonNegative = 250
    """Milliseconds before the second attempt."""
    tool_timeout: Annotated[float, Field(gt=0, le=604_800)] = 30
    """Seconds for one tool call."""
    max_tool_output_chars: Count = 20_000
    """A longer result is cut, with a note."""
    max_context_tokens: Count | None = None
    """Drops the oldest whole turns to fit, at four bytes a token. It never cuts the current turn."""
    provider_failure_message: str | None = None
    """What the user is told when the provider fails. Default: a short apology."""
    daily_token_cap_per_tenant: Natural | None = None
    """Checked when a turn starts, against all that the tenant and env have used since midnight UTC."""
    compact_at_tokens: Count | None = None
    """Has the model sum up a history that would pass this or `max_history_turns`."""


class Budgets(Strict):
    max_steps: Count | None = None
    """Model calls."""
    max_tokens: Count | None = None
    """Tokens, in and out."""
    max_cost_usd: Positive | None = None
    """Cost. The model's price must be known."""
    max_wall_time_seconds: Positive | None = None
    """Seconds of work. Time spent parked, or waiting for a provider, doesn't count."""


class Pricing(Strict):
    input_per_mtok: NonNegative
    """US dollars for a million tokens of input."""
    output_per_mtok: NonNegative
    """US dollars for a million tokens of output."""
    cached_input_per_mtok: NonNegative | None = None
    """US dollars for a million tokens that the provider reads from its cache."""


class AgentSettings(Strict):
    """The settings that are the same in an agent file and in a journal."""

    agent_id: Annotated[str, Field(min_length=1)] = "agent"
    """The name by which callers ask for the agent. Default: the file's name, less its extension."""
    description: str | None = None
    """What other agents' models are told of this agent."""
    system_prompt: str = ""
    """The model's instructions."""
    llm: Llm | None = None
    """The model."""
    opening_message: str | None = None
    """Answers a session's first message, if that is blank, with no model call."""
    output_schema: dict[str, JsonValue] | None = None
    """A JSON Schema, with any root, that the reply must fit."""
    on_tool_error: Literal["report", "retry", "stop"] = "report"
    """`report` gives the model the error. `retry` adds a user message too. `stop` fails the turn."""
    tool_error_prompt: str | None = None
    """The message for `retry`. It may use `{tool_names}` and `{error}`. Default: a request to correct the call."""
    limits: Limits = Field(default_factory=Limits)
    """Limits on a turn, its history and its retries."""
    budgets: Budgets | None = None
    """What one run may use before it parks and asks for more."""
    pricing: Pricing | None = None
    """The model's prices. Default: its list price."""
    attachments: bool | list[str] | None = None
    """`true` takes every kind of file that we can read. Or list media types, as in `[image/*, application/pdf]`."""
    on_park: Literal["answer", "wait"] | None = None
    """With `answer`, the default, a park is the response. With `wait`, the requester hears only how the run ends."""
    on_text_while_parked: Literal["cancel", "side_turn"] | None = None
    """What a message does to a parked run. Default: `side_turn` for an approval or a `Wait`, and otherwise `cancel`."""
    on_busy: Literal["queue", "interrupt"] | None = None
    """What a message does while a turn is running. Default: `queue`."""
    park_timeout: Annotated[float, Field(gt=0, le=MAX_PARK_SECONDS)] | None = None
    """Seconds until a park expires, up to 400 days. Default: the session's lifetime, which is 7 days."""
    guardrails: list[GuardrailRef] | None = None
    """Checks that deny or rewrite what is said, in order."""
    redact: list[str] | None = None
    """What to mask: `card`, `email`, `iban`, `phone`, `secret`, or the name of a function in `tools.py`."""
    memory: MemorySpec | None = None
    """Gives the model tools to keep notes and facts."""
    knowledge: KnowledgeSpec | None = None
    """Shows the model passages from documents. `true` reads the folder `knowledge`."""
    conversational: bool | None = None
    """Gives the model the tool `end_conversation`."""
    handoffs: list[str] | None = None
    """The agents of this pack to which the model may give the conversation."""
    human_handoff: bool | None = None
    """Gives the model the tool `transfer_to_human`."""

    @field_validator(
        "guardrails", "redact", "memory", "conversational", "handoffs", "human_handoff", mode="before"
    )
    @classmethod
    def _is_on(cls, value: Any) -> Any:
        return unless_empty(value)

    @field_validator("knowledge", mode="before")
    @classmethod
    def _has_knowledge(cls, value: Any) -> Any:
        return {"path": "knowledge"} if value is True else unless_empty(value)

    @field_validator("attachments", mode="before")
    @classmethod
    def _names_media_types(cls, value: Any) -> Any:
        if value is None or isinstance(value, bool):
            return value
        if not isinstance(value, list) or not all(isinstance(kind, str) for kind in value):
            raise ValueError("make it true, or a list of media types such as [image/*, application/pdf]")
        for kind in value:
            if not matching([kind]):
                raise ValueError(f"models can't read {kind!r}; choose from {', '.join(MEDIA_TYPES)}")
        return value

    @field_validator("output_schema")
    @classmethod
    def _is_a_schema(cls, schema: dict[str, Any] | None) -> dict[str, Any] | None:
        if schema is not None:
            from aw_runtime.core.output import check_schema

            check_schema(schema)
        return schema


class AgentSpec(AgentSettings):
    sub_agents: list[str] | None = None
    """The agents that this agent has as tools."""

    @property
    def retrieves(self) -> bool:
        """Whether each turn begins with a search."""
        return bool(self.knowledge or (self.memory and self.memory.long_term))

    @property
    def colleagues(self) -> tuple[str, ...]:
        """The agents that this agent may hand off to or ask."""
        return tuple(dict.fromkeys([*(self.handoffs or ()), *(self.sub_agents or ())]))
