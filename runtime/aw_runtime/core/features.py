"""The settings for guardrails, memory and knowledge, in our shapes and in Greentic's."""

from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, field_validator, model_validator

from aw_runtime.core.strict import BaseUrl, KeyVariable, Strict

GREENTIC_EMBED = "GREENTIC_KNOWLEDGE_EMBED_"
MEMORY_WRITES = frozenset(("remember", "save_memory", "forget_memory"))
"""The built-in tools that have an effect. Repeating a call to one does no harm."""
_BINDING_KEYS = ("provider", "capability", "params", "credential_ref")


def _binding(given: dict[str, Any]) -> dict[str, Any]:
    if unknown := [key for key in given if key not in _BINDING_KEYS]:
        raise ValueError(f"`{unknown[0]}` is an unknown key; a binding has {', '.join(_BINDING_KEYS)}")
    if not isinstance(given.get("params") or {}, dict):
        raise ValueError("make `params` a mapping")
    return given


class GuardrailRef(Strict):
    """An entry of `guardrails`. The journal omits `config`, since a resumed run uses today's guardrails."""

    cap_id: str
    """A stock guardrail, such as `greentic:guardrail/injection`, or the name of an object in `tools.py`. An entry
    may be just this."""
    offer_id: str | None = Field(None, exclude=True)
    """Accepted for Greentic's files, and ignored."""
    config: JsonValue = Field(None, exclude=True)
    """A stock guardrail's settings. Your own gets this as `ctx.config`."""
    mode: Literal["enforce", "monitor"] = "enforce"
    """`monitor` only records a denial. Rewrites still apply."""

    @model_validator(mode="before")
    @classmethod
    def _by_name(cls, given: Any) -> Any:
        return {"cap_id": given} if isinstance(given, str) else given


Tier = Annotated[
    bool, BeforeValidator(lambda on: bool(_binding(on)) if isinstance(on, dict) else on or False)
]


class MemorySpec(Strict):
    short_term: Tier = False
    """Notes that belong to the session."""
    long_term: Tier = False
    """Facts that belong to the user, in any session."""


class Embedding(Strict):
    model: str = ""
    """The model's name at an OpenAI-compatible endpoint."""
    base_url: BaseUrl | None = None
    """Default: `OPENAI_BASE_URL`, or OpenAI's own. Only that address gets `OPENAI_API_KEY`."""
    api_key_env: KeyVariable | None = None
    """The variable that holds the key, for any other address."""

    @property
    def is_greentic(self) -> bool:
        return self.api_key_env == f"{GREENTIC_EMBED}API_KEY"

    @model_validator(mode="before")
    @classmethod
    def _from_binding(cls, given: Any) -> Any:
        if not (isinstance(given, dict) and "provider" in given and "model" not in given):
            return given
        model = (_binding(given).get("params") or {}).get("model")
        return {"model": model or "", "api_key_env": f"{GREENTIC_EMBED}API_KEY"}

    @model_validator(mode="after")
    def _names_a_model(self) -> Self:
        if not (self.model or self.is_greentic):
            raise ValueError("add `model`, the endpoint's name for the embedding model")
        return self


class KnowledgeSpec(Strict):
    path: str = "knowledge"
    """The subfolder of the pack that has the documents. It may be a link to elsewhere."""
    top_k: Annotated[int, Field(ge=0, le=100)] = 5
    """Passages to show, at most 100. This key alone doesn't turn knowledge on."""
    embedding: Embedding | None = None
    """Adds a search by meaning."""
    tool: str | None = None
    """A tool that does the search instead."""
    knowledge: dict[str, JsonValue] | None = Field(None, exclude=True)
    """Greentic's binding."""

    @field_validator("path")
    @classmethod
    def _names_a_folder(cls, path: str) -> str:
        if not PurePosixPath(path).parts or "\0" in path:
            raise ValueError("name a folder, such as `help`")
        return path

    @field_validator("knowledge")
    @classmethod
    def _is_a_binding(cls, given: dict[str, Any] | None) -> dict[str, Any] | None:
        return given and _binding(given)


def unless_empty(given: Any) -> Any:
    """None for a feature that is off. Greentic's files spell out the features that they don't use."""
    if isinstance(given, dict) and not any(value for key, value in given.items() if key != "top_k"):
        return None
    return given or None
