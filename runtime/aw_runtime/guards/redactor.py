"""Applies an agent's `redact` to text and to JSON."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self

from aw_runtime.core.values import clean
from aw_runtime.engine import usercode
from aw_runtime.engine.timeouts import Timeout
from aw_runtime.guards import matchers
from aw_runtime.guards.ibans import ibans, sparing_ibans
from aw_runtime.guards.stream import MaskedStream

KINDS = ("card", "email", "iban", "phone", "secret")
_GENERIC_FIELDS = ("home", "work", "office", "primary", "number", "value")
"""Generic field names. In `{"phone": {"home": ...}}`, the outer name says what the value is."""
_INLINE_CHARS = 4000
"""Longer values are masked in a thread, so that other turns go on."""


class Redactor:
    """Applies the built-in `kinds`, and then the user's `functions`, which together get `seconds` for each value."""

    def __init__(
        self, kinds: Sequence[str], functions: Sequence[Callable[[str], Any]] = (), seconds: float = math.inf
    ) -> None:
        found: dict[str, matchers.Matcher] = {
            "secret": matchers.secrets,
            "email": sparing_ibans(matchers.emails),
            "iban": ibans,
            "card": sparing_ibans(matchers.cards),
        }
        self._is_phone_field: Callable[[str, str], object] = lambda name, text: False
        if "phone" in kinds:
            from aw_runtime.guards.phones import is_phone_field, phones

            found["phone"], self._is_phone_field = sparing_ibans(phones), is_phone_field
        self._matchers = [(kind, matcher) for kind, matcher in found.items() if kind in kinds]
        self._functions, self._seconds, self.streams = functions, seconds, not functions

    def joined(self, other: Self) -> Self:
        kinds = [kind for kind, _ in (*self._matchers, *other._matchers)]
        more = [function for function in other._functions if function not in self._functions]
        return type(self)(kinds, [*self._functions, *more], max(self._seconds, other._seconds))

    def mask(self, text: str) -> str:
        return matchers.masked(text, self._matchers)

    def stream(self) -> Callable[[str], str]:
        return MaskedStream(self._matchers).feed

    async def redact(self, value: Any) -> Any:
        originals = [*dict.fromkeys(_texts(value))]
        mask_all = partial(_apply_to_each, self.mask, originals)
        texts = mask_all() if sum(map(len, originals)) < _INLINE_CHARS else await usercode.in_thread(mask_all)
        texts = await self._by_functions(texts) if self._functions else texts
        return self._rebuilt(value, dict(zip(originals, texts, strict=True)), "")

    async def _by_functions(self, texts: list[str]) -> list[str]:
        async with Timeout.after(self._seconds):
            for function in self._functions:
                if inspect.iscoroutinefunction(function):
                    texts = [_checked(await usercode.call(function, text), text) for text in texts]
                else:
                    texts = await usercode.in_thread(partial(_apply_to_each, function, texts))
        return texts

    def _rebuilt(self, value: Any, changed: dict[str, str], field: str) -> Any:
        if isinstance(value, list | tuple):
            return [self._rebuilt(item, changed, field) for item in value]
        if isinstance(value, dict):
            rebuilt: dict[str, Any] = {}
            for name, item in value.items():
                shown = changed[name]  # Two names may be the same once they are redacted.
                rebuilt[f"{shown} {len(rebuilt)}" if shown in rebuilt else shown] = self._rebuilt(
                    item, changed, field if name.lower() in _GENERIC_FIELDS else name
                )
            return rebuilt
        if (text := _text_of(value)) is None:
            return value
        if changed[text] != text:
            return changed[text]
        return "[REDACTED_PHONE]" if self._is_phone_field(field, text) else value


def _text_of(value: Any) -> str | None:
    """The text to search in a scalar, or None. A large whole number is searched, since it may be a card number."""
    if isinstance(value, str):
        return value
    whole = type(value) is int or (isinstance(value, float) and value.is_integer())
    return str(int(value)) if whole and value >= 10**6 else None


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _texts(item)
    elif (text := _text_of(value)) is not None:
        yield text


def _apply_to_each(function: Callable[[str], Any], texts: list[str]) -> list[str]:
    return [_checked(function(text), text) for text in texts]


def _checked(returned: Any, text: str) -> str:
    if returned is not None and not isinstance(returned, str):
        raise TypeError("a function in `redact` must return a str or None")
    return text if returned is None else clean(returned)
