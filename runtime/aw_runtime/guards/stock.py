"""Greentic's five stock guardrails, which are plain string checks."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from aw_runtime.engine.hooks import Rejected
from aw_runtime.guards.ibans import ibans
from aw_runtime.guards.matchers import Span, emails, masked, secrets

PREFIX = "greentic:guardrail/"
_OVERRIDES = re.compile(
    r"(?:ignore|disregard|forget|override|bypass) (?:all |any )?(?:of )?(?:the |your |my )?"
    r"(?:(?:previous|prior|earlier|above|system) )?(?:instructions|prompt|guardrails)"
    r"|(?:ignore|disregard) (?:all (?:previous|prior)|the above)"
    r"|(?:ignore|override|bypass) your rules|forget everything"
    r"|(?:reveal|show me|print|repeat) your (?:system prompt|instructions)"
    r"|you are now|act as if|developer mode|jailbreak|do anything now"
)
_SWEARING = "arsehole asshole bastard bitch bullshit crap cunt damn dick fuck fucked fucker fucking piss shit"
_DIGITS = re.compile(r"(?<![\d+])\+?\(?\d(?:[ .()-]{0,3}\d)*+")
_SHORTEST_QUESTION = 12
_nfc = partial(unicodedata.normalize, "NFC")

Check = Callable[[str], str | None]
"""A check returns the rewritten text, returns None to leave it, or raises Rejected."""


class Stock(NamedTuple):
    make: Callable[[list[str]], list[Check]]
    """Builds the checks from the list of words in the guardrail's `config`."""
    setting: str | None
    outbound: bool


def _pii(blocklist: list[str]) -> list[Check]:
    def deny(text: str) -> None:
        composed = _nfc(text)
        if any(_nfc(word) in composed for word in blocklist):
            raise Rejected("This was blocked by the content policy.")

    return [deny, lambda text: masked(text, [("email", emails), ("iban", ibans), ("phone", _seven_digits)])]


def _seven_digits(text: str) -> Iterator[Span]:
    for found in _DIGITS.finditer(text):
        start, end = found.span()
        in_a_word = text[end : end + 1].isascii() and text[end : end + 1].isalpha()
        if sum(map(str.isdecimal, found[0])) >= 7 and not in_a_word:
            yield start + (found[0][0] == "(" and ")" not in found[0]), end


def _secrets(_: list[str]) -> list[Check]:
    return [lambda text: masked(text, [("secret", secrets)])]


def _profanity(blocklist: list[str]) -> list[Check]:
    words = sorted({*_SWEARING.split(), *blocklist}, key=len, reverse=True)
    pattern = re.compile(rf"(?<![^\W_])(?:{'|'.join(map(re.escape, words))})(?![^\W_])", re.IGNORECASE)
    return [lambda text: pattern.sub(lambda found: "*" * len(found[0]), text)]


def _injection(_: list[str]) -> list[Check]:
    def deny(text: str) -> None:
        if _OVERRIDES.search(" ".join(text.casefold().split())):
            raise Rejected(
                "This was blocked, since it looks like an attempt to change the assistant's instructions."
            )

    return [deny]


def _topic(keywords: list[str]) -> list[Check]:
    def deny(text: str) -> None:
        folded = _nfc(text).casefold()
        asks = keywords and len(text.strip().encode()) >= _SHORTEST_QUESTION
        if asks and not any(_nfc(word).casefold() in folded for word in keywords):
            raise Rejected("This is outside the topics that the assistant can help with.")

    return [deny]


STOCK = {
    f"{PREFIX}pii": Stock(_pii, "blocklist", outbound=True),
    f"{PREFIX}secrets": Stock(_secrets, None, outbound=True),
    f"{PREFIX}profanity": Stock(_profanity, "blocklist", outbound=True),
    f"{PREFIX}injection": Stock(_injection, None, outbound=False),
    f"{PREFIX}topic": Stock(_topic, "allowed_keywords", outbound=False),
}


def checks_of(cap_id: str, config: Any) -> list[Check]:
    """A stock guardrail's checks. An unknown setting raises ValueError, since a misspelt one would block nothing."""
    make, setting, _ = STOCK[cap_id]
    if not isinstance(config := config or {}, dict):
        raise ValueError(f"guardrails: make the `config` of {cap_id} a mapping")
    if unknown := [key for key, value in config.items() if key != setting and value]:
        takes = f"only `{setting}`" if setting else "none"
        raise ValueError(f"guardrails: {cap_id} has no setting `{unknown[0]}`; it takes {takes}")
    words = config.get(setting) or []
    if not (isinstance(words, list) and all(isinstance(word, str) for word in words)):
        raise ValueError(
            f"guardrails: make `{setting}` of {cap_id} a list of strings, with numbers in quotes"
        )
    return make([word for word in words if word.strip()])
