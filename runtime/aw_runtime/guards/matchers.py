"""Finds card numbers, emails and keys in a text, in linear time.

`stream.py` relies on two rules. Only a PEM block's match holds a line break. A space in any other match follows
a digit or one of `NUMBER_MARKS`. IBANs break these rules, so `stream.py` treats them separately.
"""

import re
from collections.abc import Callable, Iterable, Iterator

from stdnum import luhn

from aw_runtime.core.scripts import UNSPACED

Span = tuple[int, int]
Matcher = Callable[[str], Iterable[Span]]

SPACES, DASHES = " \u00a0\u2007\u2009\u202f\u3000", "\\-\u2010-\u2015\u2212\uff0d"
NUMBER_MARKS = f"{DASHES}.+()/"
PEM_START = "-----BEGIN"

_ID = r"(?<![0-9A-Za-z])(?:[0-9A-Fa-f]{8}(?:-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}|(?=\d*+[A-Fa-f])[0-9A-Fa-f]{24,}+)(?![0-9A-Za-z])"  # noqa: E501
"""A UUID or a digest, whose digits mustn't be read as a card number."""
_GROUPS = re.compile(rf"{_ID}|(?P<groups>\d++(?:(?:[{SPACES}{DASHES}]{{1,3}}|[.\t])\d++)*+)")
_DIGITS = re.compile(r"\d+")
_ISSUED = re.compile(
    r"4\d{12}(\d{3}){0,2}"  # Visa
    r"|(5[1-5]\d\d|222[1-9]|22[3-9]\d|2[3-6]\d\d|27[01]\d|2720)\d{12}"  # Mastercard
    r"|3[47]\d{13}"  # American Express
    r"|3(0[0-5]|[689]\d)\d{11,16}"  # Diners Club
    r"|(35\d\d|220[0-4]|5[06-8]\d\d|6\d{3}|8[12]\d\d|9792)\d{12,15}"  # JCB, Mir, Maestro, Discover, UnionPay and others
)
_LAYOUTS = ((4, 4, 4, 4), (4, 6, 5), (4, 6, 4), (4, 4, 4, 3), (4, 4, 4, 4, 3), (4, 4, 8), (8, 4, 4), (8, 8))

_LETTER = rf"[^\W{UNSPACED}]"
_DOMAIN = re.compile(
    rf"(?:@|%40|\uff20)(?![1-4]x\.(?:png|jpe?g|webp|gif|svg)\b)(?:(?:{_LETTER}|-)++\.)+(?:[^\W\d_{UNSPACED}]{{2,}}+)"
)
_LOCAL_PART = re.compile(rf"(?:{_LETTER}|[.+%-]|'(?={_LETTER}))*+")

_TOKEN = re.compile(
    r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[23][0-9A-Fa-f]))(?:"
    r"sk-[\w-]{8,}|[sr]k_(?:live|test)_\w{8,}|whsec_\w{16,}"
    r"|gh[pousr]_\w{8,}|github_pat_\w{8,}|glpat-[\w-]{16,}|hf_[A-Za-z0-9]{30,}"
    r"|xox[abeprs]-[\w-]+|A[KS]IA[A-Z0-9]{12,}|AIza[\w-]{8,}"
    r"|eyJ[\w-]{8,}+(?:\.[\w-]++)*+=*"
    r")",
    re.ASCII,
)
_PEM = re.compile(
    rf"{PEM_START}[A-Z0-9 ]{{0,40}}PRIVATE KEY[A-Z ]{{0,10}}-----.*?(?:-----END[A-Z0-9 ]{{0,60}}-----|\Z)",
    re.DOTALL,
)


def cards(text: str) -> Iterator[Span]:
    """Find card numbers: those with a length and a prefix that an issuer uses, and a valid check digit."""
    for run in _GROUPS.finditer(text):
        if not run["groups"] or len(run[0]) < 13:
            continue
        groups = [*_DIGITS.finditer(text, *run.span())]
        if "." not in run[0] and len(groups[0][0]) >= 4 and _is_card(groups):
            yield run.span()
            continue
        # A card may stand among other numbers, such as its expiry date.
        for first, group in enumerate(groups):
            if len(group[0]) in (4, 8):
                yield from _card_from(groups[first : first + 5])
            elif not (first and text[group.start() - 1] == ".") and _is_card([group]):
                yield group.span()


def _card_from(groups: list[re.Match[str]]) -> Iterator[Span]:
    """Find a card at the start of these groups of digits, grouped as on a card or with two groups joined."""
    sizes = tuple(len(group[0]) for group in groups)
    for layout in _LAYOUTS:
        if sizes[: len(layout)] == layout and _is_card(groups[: len(layout)]):
            yield groups[0].start(), groups[len(layout) - 1].end()
            return


def _is_card(groups: list[re.Match[str]]) -> bool:
    if not 13 <= len(number := "".join(group[0] for group in groups)) <= 19:
        return False
    number = "".join(str(int(digit)) for digit in number)  # Digits of any script, as ASCII.
    return bool(_ISSUED.fullmatch(number)) and luhn.is_valid(number)


def emails(text: str) -> Iterator[Span]:
    """Find email addresses. The search goes outwards from each `@`, so that a long word is read only once."""
    after = 0
    for domain in _DOMAIN.finditer(text):
        local = _LOCAL_PART.match(text[after : domain.start()][::-1])
        if local and (size := len(local[0].rstrip(".-"))):
            yield domain.start() - size, domain.end()
        after = domain.start() + 1


def secrets(text: str) -> Iterator[Span]:
    """Find API keys by their issuers' prefixes, and private keys in PEM."""
    for pattern in (_TOKEN, _PEM):
        yield from (found.span() for found in pattern.finditer(text))


def _replacements(text: str, matchers: Iterable[tuple[str, Matcher]]) -> list[tuple[int, int, str]]:
    """Each match in order, as (start, end, replacement). Overlapping matches are merged."""
    found = [(*span, f"[REDACTED_{kind.upper()}]") for kind, matcher in matchers for span in matcher(text)]
    merged: list[tuple[int, int, str]] = []
    for start, end, mark in sorted(found, key=lambda match: (match[0], -match[1])):
        if merged and start < merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]), merged[-1][2])
        else:
            merged.append((start, end, mark))
    return merged


def masked(text: str, matchers: Iterable[tuple[str, Matcher]], at: int = 0) -> str:
    """The text from `at` on, with its matches replaced. The text before `at` is only context."""
    pieces = []
    for start, end, mark in _replacements(text, matchers):
        if start >= at:
            pieces += [text[at:start], mark]
            at = end
    return "".join([*pieces, text[at:]])
