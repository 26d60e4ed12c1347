"""Redacts a text that is still arriving, by holding back the end that may yet become part of a match."""

import re
from collections.abc import Sequence

from aw_runtime.core.scripts import UNSPACED
from aw_runtime.guards import ibans
from aw_runtime.guards.matchers import NUMBER_MARKS, PEM_START, Matcher, masked

_CONTEXT = 40
# A number's groups are at most three characters apart.
_LAST_BREAK = re.compile(rf"(?s:.*)(?:[\n{UNSPACED}]|[^\d\s{NUMBER_MARKS}][{NUMBER_MARKS}]{{0,3}}\s)")


class MaskedStream:
    def __init__(self, matchers: Sequence[tuple[str, Matcher]]) -> None:
        self._matchers = matchers
        self._held: list[str] = []
        self._sent = self._tail = ""
        self._in_a_key = False

    def feed(self, text: str) -> str:
        """Take more text, and return what is now safe to send. After the start of a PEM block, nothing more is."""
        recent = self._tail + text
        known, self._tail = len(self._tail), recent[-ibans.MAX_LENGTH :]
        self._in_a_key |= PEM_START in recent
        found = None if self._in_a_key else _LAST_BREAK.match(recent, max(0, known - len(PEM_START)))
        if not found or found.end() <= known or ibans.ends_inside_iban(recent[: found.end()]):
            self._held.append(text)
            return ""
        cut, at = found.end() - known, len(self._sent)
        whole, self._held = "".join([self._sent, *self._held, text[:cut]]), [text[cut:]]
        self._sent = whole[-_CONTEXT:]
        return masked(whole, self._matchers, at)
