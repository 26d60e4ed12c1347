"""Finds phone numbers. The country is unknown, so bare digits count only after a word such as "phone"."""

import re
from collections.abc import Iterator

import phonenumbers

from aw_runtime.guards.matchers import DASHES, SPACES, Span

_GAP = rf"[{SPACES}{DASHES}()/.]{{1,3}}"
_APART = rf"[{SPACES}{DASHES}.]"
_NUMBER = re.compile(rf"(?<![A-Za-z\d])(?:\((?=\+?\d{{1,5}}\)))?\+?\d(?:(?:{_GAP})?\d){{6,16}}(?!\d)")
_INTERNATIONAL = re.compile(
    rf"(?<![\dA-Za-z])(?:\((?=\+\d{{1,3}}\)))?(?:\+|00(?=[1-9]\d{{0,2}}[{SPACES}]))\d(?:(?:{_GAP})?\d){{6,16}}(?!\d)"
)
_NATIONAL = re.compile(
    rf"(?<![A-Za-z\d_#\-\u2010\u2011])(?<!\d\.)(?:"
    rf"(?:1{_APART}?)?(?:\([2-9]\d\d\){_APART}?|[2-9]\d\d{_APART})\d{{3}}{_APART}\d{{4}}"  # North America
    rf"|(?P<zero>(?:\(0\d{{1,4}}\){_APART}?|0[1-9]\d{{0,3}}[{SPACES}{DASHES}./])\d{{2,8}}(?:{_APART}\d{{2,4}}){{0,3}})"
    rf")(?!(?!x\d)[A-Za-z\d]|[{DASHES}.:]\d)"
)
_DATE_OR_PRICE = re.compile(
    r"\d\d?([./-])\d\d?\1(?:\d{4}(?!\d)|\d\d\s)|\d\d \d\d 20\d\d(?!\d)|\d{4}([./-])\d\d\2\d\d(?![\d./-])"
    r"|[^.]+\.\d\d\Z"
)

_NAMES = (
    r"(?:(?<![a-z])|(?-i:(?<=[a-z]{2})(?=[A-Z])))"  # A word's start, in camelCase too
    r"(?:(?:tele|cell|mobile|home|work)?phone|mobile|cell|tel|fax|whatsapp|msisdn|telefon[oe]?|teléfono|téléphone|móvil|телефон)s?"
    r"(?:[ _-]?(?:numbers?|no))?"
)
_FIELD = re.compile(rf"{_NAMES}\Z", re.IGNORECASE)
_INTRODUCED = re.compile(
    rf"(?:{_NAMES}(?: is| es)?|\b(?:call|text|ring) (?:me|us)(?: at| on)?|(?:电话|手机)号?码?是?)\W{{0,4}}\Z",
    re.IGNORECASE,
)
_CONTEXT = 30
"""How many characters before a number are searched for a word such as "phone"."""


def phones(text: str) -> Iterator[Span]:
    for found in _NUMBER.finditer(text):
        if _is_plausible(found[0], 7) and _INTRODUCED.search(
            text, max(0, found.start() - _CONTEXT), found.start()
        ):
            yield found.span()
    for found in _NATIONAL.finditer(text):
        if not found["zero"] or _is_plausible(found[0], 10):
            yield found.span()
    for found in _INTERNATIONAL.finditer(text):
        if size := _international_length(found[0]):
            yield found.start(), found.start() + size


def is_phone_field(name: str, text: str) -> bool:
    """Whether a JSON field holds a phone number, judging by its name and its digits."""
    return bool(_FIELD.search(name[-_CONTEXT:]) and _NUMBER.fullmatch(text.strip())) and _is_plausible(
        text, 7
    )


def _is_plausible(number: str, fewest: int) -> bool:
    return fewest <= sum(map(str.isdecimal, number)) <= 15 and not _DATE_OR_PRICE.match(number)


def _international_length(number: str) -> int:
    """The length of the longest prefix that is a possible number in its country, or 0. Another number may follow
    it.
    """
    # An id may start with 00 too, so such a number must be in a range that is in use.
    fits_its_country = phonenumbers.is_valid_number if number[0] == "0" else phonenumbers.is_possible_number
    for end in reversed([found.end() for found in re.finditer(rf"\d(?=[{SPACES}/]|\Z)", number)]):
        try:
            if _is_plausible(start := re.sub("^00", "+", number[:end]), 7) and fits_its_country(
                phonenumbers.parse(start)
            ):
                return end
        except phonenumbers.NumberParseException:
            pass
    return 0
