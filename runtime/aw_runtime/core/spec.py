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
    tool_calls: list[ScriptedCall] = []
    delay: NonNegative = 0
    tokens_in: Natural = 0
    tokens_out: Natural = 0
    tokens_cached: Natural | None = None
    reasoning: str | None = None
    stop: Literal["length", "refusal"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, entry: Any) -> Any:
        return {"text": entry} if isinstance(entry, str) else entry


class Llm(Strict):
    provider: str
    model: str = ""
    base_url: BaseUrl | None = None
    api_key_env: KeyVariable | None = None
    credential_ref: str | None = None
    max_tokens: Count | None = None
    temperature: NonNegative | None = None
    reasoning: bool | Literal["minimal", "low", "medium", "high", "xhigh"] | None = None
    script: Annotated[list[ScriptedAnswer], Field(min_length=1)] | None = None
    timeout: Annotated[float, Field(gt=0, le=604_800)] | None = None
    cache: bool = True
    fallbacks: Annotated[list["Llm"], Field(max_length=8)] | None = None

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
    timeout: Annotated[float, Field(gt=0, le=604_800)] = 120
    provider_wait: Annotated[float, Field(ge=0, le=604_800)] = 120
    max_history_turns: Natural = 20
    llm_retry_attempts: Natural = 3
    llm_retry_backoff: NonNegative = 250
    tool_timeout: Annotated[float, Field(gt=0, le=604_800)] = 30
    max_tool_output_chars: Count = 20_000
    max_context_tokens: Count | None = None
    provider_failure_message: str | None = None
    daily_token_cap_per_tenant: Natural | None = None
    compact_at_tokens: Count | None = None


class Budgets(Strict):
    max_steps: Count | None = None
    max_tokens: Count | None = None
    max_cost_usd: Positive | None = None
    max_wall_time_seconds: Positive | None = None


class Pricing(Strict):
    input_per_mtok: NonNegative
    output_per_mtok: NonNegative
    cached_input_per_mtok: NonNegative | None = None


class AgentSettings(Strict):
    """The settings that are the same in an agent file and in a journal."""

    agent_id: Annotated[str, Field(min_length=1)] = "agent"
    description: str | None = None
    system_prompt: str = ""
    llm: Llm | None = None
    opening_message: str | None = None
    output_schema: dict[str, JsonValue] | None = None
    on_tool_error: Literal["report", "retry", "stop"] = "report"
    tool_error_prompt: str | None = None
    limits: Limits = Field(default_factory=Limits)
    budgets: Budgets | None = None
    pricing: Pricing | None = None
    attachments: bool | list[str] | None = None
    on_park: Literal["answer", "wait"] | None = None
    on_text_while_parked: Literal["cancel", "side_turn"] | None = None
    on_busy: Literal["queue", "interrupt"] | None = None
    park_timeout: Annotated[float, Field(gt=0, le=MAX_PARK_SECONDS)] | None = None
    guardrails: list[GuardrailRef] | None = None
    redact: list[str] | None = None
    memory: MemorySpec | None = None
    knowledge: KnowledgeSpec | None = None
    conversational: bool | None = None
    handoffs: list[str] | None = None
    human_handoff: bool | None = None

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
