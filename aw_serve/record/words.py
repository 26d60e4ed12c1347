"""Splits text into the words by which runs are found. Both databases index these, so both find the same runs."""

import re
import unicodedata

MAX_WORDS, MAX_LETTERS = 8000, 24
"""For one run. PostgreSQL's index takes at most 1 MB of them."""

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
"""Thai, Lao, Japanese and Chinese, which have no spaces between words."""
_WORD = re.compile(rf"([{_UNSPACED}]+)|[^\W_{_UNSPACED}]+")


def words_of(text: str) -> list[str]:
    """Each word once, without case. Unspaced text gives each of its letters, and each pair."""
    words: dict[str, None] = {}
    for found in _WORD.finditer(unicodedata.normalize("NFKC", text).casefold()):
        if letters := found[1]:
            words |= dict.fromkeys(letters[at : at + size] for at in range(len(letters)) for size in (1, 2))
        else:
            words[found[0][:MAX_LETTERS]] = None
        if len(words) >= MAX_WORDS:
            break
    return [*words][:MAX_WORDS]
