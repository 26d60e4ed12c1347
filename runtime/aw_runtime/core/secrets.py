"""A request's secrets, which only its tools get."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import quote, quote_plus

MASK = "[SECRET]"


@dataclass(frozen=True, repr=False, eq=False)
class Secrets(Mapping[str, str]):
    """Printing this shows only the names."""

    given: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def _pattern(self) -> re.Pattern[str] | None:
        forms = {form for value in self.given.values() if value for form in _forms_of(value)}
        longest_first = sorted(forms, key=lambda form: (-len(form), form))
        return re.compile("|".join(map(re.escape, longest_first))) if forms else None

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
        if not (pattern := self._pattern):
            return value
        if isinstance(value, dict):
            return {self.mask(name): self.mask(item) for name, item in value.items()}
        if isinstance(value, list):
            return [*map(self.mask, value)]
        if type(value) is int and pattern.fullmatch(str(value)):
            return MASK
        return pattern.sub(MASK, value) if isinstance(value, str) else value


def _forms_of(value: str) -> set[str]:
    """As it is, in a URL, in JSON text, and in an exception's text."""
    in_urls = {encode(value, safe) for encode in (quote, quote_plus) for safe in ("", "/")}
    in_json = {json.dumps(value, ensure_ascii=escaped)[1:-1] for escaped in (True, False)}
    return {value, repr(value)[1:-1], *in_urls, *in_json}
