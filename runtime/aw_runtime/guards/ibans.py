"""Finds IBANs, by their country's length and layout and by their check digits."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from stdnum import iban, numdb

from aw_runtime.guards.matchers import DASHES, SPACES, Matcher, Span

MAX_LENGTH = 34 * 4
"""The length of the longest IBAN with the widest gaps, in characters."""
_GAP = rf"[{SPACES}{DASHES}.\t]{{0,3}}"
# A country's code may stand apart only in capitals, since `at`, `be` and `no` are words.
_START = re.compile(
    rf"(?=[A-Za-z]{{2}}(?![A-Za-z]))(?:(?<![0-9A-Za-z])|(?<=(?i:iban))|(?<=\\[nrt])|(?<=%[23][0-9A-Fa-f]))"
    rf"(?:[A-Z]{{2}}(?={_GAP}(?:[0-9]|\Z))|[A-Za-z]{{2}}(?=[0-9]))"
)
_CHARACTER = rf"(?:{_GAP}[0-9A-Za-z])"
_REGISTRY = numdb.get("iban")


def ibans(text: str) -> Iterator[Span]:
    for start in _START.finditer(text):
        if (rest := _rest(start[0].upper())) and (found := rest.complete.match(text, start.end())):
            number = "".join(filter(str.isalnum, start[0] + found[0]))
            if iban.is_valid(number, check_country=False):
                yield start.start(), found.end()


def ends_inside_iban(text: str) -> bool:
    """Whether more text may complete an IBAN that has begun."""
    starts = _START.finditer(text, max(0, len(text) - MAX_LENGTH))
    return any(
        (rest := _rest(start[0].upper())) and rest.partial.fullmatch(text, start.end()) for start in starts
    )


def sparing_ibans(matcher: Matcher) -> Matcher:
    """Wrap a matcher so that it can't match part of an IBAN: it sees each IBAN as one word with no digits."""

    def match(text: str) -> Iterable[Span]:
        pieces, at = [], 0
        for start, end in ibans(text):
            pieces += [text[at:start], "x" * (end - max(start, at))]
            at = max(at, end)
        return matcher("".join([*pieces, text[at:]]))

    return match


class _Rest(NamedTuple):
    complete: re.Pattern[str]
    partial: re.Pattern[str]


@cache
def _rest(country: str) -> _Rest | None:
    """Patterns for what follows a country's code in an IBAN. None if the country has no IBANs."""
    if not (layout := _REGISTRY.info(country)[0][1].get("bban")):
        return None
    count = 2 + sum(map(int, re.findall(r"\d+", layout)))
    return _Rest(
        complete=re.compile(rf"{_CHARACTER}{{{count}}}(?![0-9A-Za-z])"),
        partial=re.compile(rf"{_CHARACTER}{{0,{count - 1}}}{_GAP}"),
    )
