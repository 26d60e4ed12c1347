"""Finds a model's key and address."""

import os
from typing import NamedTuple

from aw_runtime.core.spec import Llm
from aw_runtime.engine.faults import keep_secret


class Access(NamedTuple):
    key: str | None
    url: str | None


def key_variables(provider: str, known: tuple[str, ...]) -> list[str]:
    """`known` are those that Pydantic AI names."""
    family = provider.partition("-")[0]
    usual = {"openai": ["OPENAI_API_KEY"], "azure": ["AZURE_OPENAI_API_KEY"]}.get(family, [])
    return [f"{_prefix(provider)}_API_KEY", *known, *usual]


def find_access(llm: Llm, first: Llm, known: tuple[str, ...], key: str | None = None) -> Access:
    """Greentic's variables come last, and are for the agent's `first` model: another server never gets that key."""
    greentic = (llm.provider, llm.base_url) == (first.provider, first.base_url)
    family = ["OPENAI_BASE_URL"] if llm.provider.startswith("openai-") else []
    url = llm.base_url or _first_set(
        [f"{_prefix(llm.provider)}_BASE_URL", *family, *["GREENTIC_LLM_BASE_URL"] * greentic]
    )
    if key:
        return Access(key, url)
    if not llm.api_key_env:
        key = _first_set([*key_variables(llm.provider, known), *["GREENTIC_LLM_API_KEY"] * greentic])
    elif not (key := _first_set([llm.api_key_env])):
        raise ValueError(f"llm.api_key_env: set the variable {llm.api_key_env}")
    return Access(key and keep_secret(key), url)


def _prefix(provider: str) -> str:
    return provider.upper().replace("-", "_")


def _first_set(names: list[str]) -> str | None:
    return next((value for name in names if (value := os.getenv(name, "").strip())), None)
