"""The part of an agent that is plain data. A run's first event holds a copy, so it has no secret."""

from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, JsonValue, field_validator, model_validator

Effect = Literal["read", "idempotent", "write"]
Positive = Annotated[float, Field(gt=0)]
Count = Annotated[int, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Natural = Annotated[int, Field(ge=0)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True)


class ScriptedCall(Strict):
    name: str
    args: JsonValue = {}
    id: str = ""


class ScriptedAnswer(Strict):
    text: str = ""
    tool_calls: list[ScriptedCall] = []
    delay: NonNegative = 0
    tokens_in: Natural = 0
    tokens_out: Natural = 0

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, entry: Any) -> Any:
        return {"text": entry} if isinstance(entry, str) else entry


class Llm(Strict):
    provider: str
    model: str = ""
    base_url: str | None = None
    api_key_env: Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")] | None = None
    max_tokens: Count | None = None
    temperature: NonNegative | None = None
    reasoning: bool | Literal["minimal", "low", "medium", "high", "xhigh"] | None = None
    script: Annotated[list[ScriptedAnswer], Field(min_length=1)] | None = None

    @field_validator("base_url")
    @classmethod
    def _holds_no_secret(cls, url: str | None) -> str | None:
        if url is not None:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError(
                    "write an address that starts with http:// or https://; variables aren't filled in here"
                )
            if "@" in parts.netloc or parts.query:
                raise ValueError("leave out the password or query, and name the key with api_key_env")
        return url

    @model_validator(mode="after")
    def _names_a_model(self) -> Self:
        if self.provider != "mock" and not self.model:
            raise ValueError("add `model`, the provider's name for the model")
        return self


class Limits(Strict):
    max_iter: Count = 8
    timeout: Annotated[float, Field(gt=0, le=604_800)] = 60
    max_history_turns: Natural = 20
    llm_retry_attempts: Natural = 3
    llm_retry_backoff: NonNegative = 250
    tool_timeout: Annotated[float, Field(gt=0, le=604_800)] = 30
    max_tool_output_chars: Count = 20_000
    max_context_tokens: Count | None = None
    provider_failure_message: str | None = None
    daily_token_cap_per_tenant: Natural | None = None


class Budgets(Strict):
    max_steps: Count | None = None
    max_tokens: Count | None = None
    max_cost_usd: Positive | None = None
    max_wall_time_seconds: Positive | None = None


class Pricing(Strict):
    input_per_mtok: NonNegative
    output_per_mtok: NonNegative


class AgentSpec(Strict):
    agent_id: Annotated[str, Field(min_length=1)] = "agent"
    system_prompt: str = ""
    llm: Llm | None = None
    opening_message: str | None = None
    output_schema: dict[str, JsonValue] | None = None
    on_tool_error: Literal["report", "retry", "stop"] = "report"
    tool_error_prompt: str | None = None
    limits: Limits = Field(default_factory=Limits)
    budgets: Budgets | None = None
    pricing: Pricing | None = None

    @field_validator("output_schema")
    @classmethod
    def _is_a_schema(cls, schema: dict[str, Any] | None) -> dict[str, Any] | None:
        if schema is not None:
            from aw_runtime.core.output import check_schema

            check_schema(schema)
        return schema
