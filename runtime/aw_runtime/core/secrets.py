"""A request's secrets, which only its tools get."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import quote

from pydantic_core import to_json

MASK = "[SECRET]"


@dataclass(frozen=True, repr=False, eq=False)
class Secrets(Mapping[str, str]):
    """Printing this shows only the names."""

    given: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def _forms(self) -> list[str]:
        forms = {form for value in self.given.values() if value for form in _forms_of(value)}
        return sorted(forms, key=lambda form: (-len(form), form))

    def __getitem__(self, name: str) -> str:
        return self.given[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.given)

    def __len__(self) -> int:
        return len(self.given)

    def __repr__(self) -> str:
        return f"Secrets({[*self]})"

    def mask(self, value: Any) -> Any:
        """A plain JSON value, with a mark in the place of each secret."""
        if not self._forms:
            return value
        if isinstance(value, dict):
            return {self.mask(name): self.mask(item) for name, item in value.items()}
        if isinstance(value, list):
            return [*map(self.mask, value)]
        if not isinstance(value, str):
            return MASK if type(value) is int and str(value) in self._forms else value
        for form in self._forms:
            value = value.replace(form, MASK)
        return value


def _forms_of(value: str) -> set[str]:
    """As it is, in a URL, in JSON text, and in an exception's text."""
    return {value, quote(value), quote(value, safe=""), to_json(value).decode()[1:-1], repr(value)[1:-1]}
