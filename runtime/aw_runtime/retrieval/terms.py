"""Turns text into search terms, in whatever language it is."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cache, lru_cache
from itertools import filterfalse, pairwise

from tantivy import Filter, TextAnalyzer, TextAnalyzerBuilder, Tokenizer

from aw_runtime.core.scripts import UNSPACED

_BY_STOP_WORDS = (
    *("english", "spanish", "french", "german", "portuguese", "italian", "dutch"),
    *("swedish", "danish", "norwegian", "finnish", "hungarian", "russian"),
)
_BY_SCRIPT = {"russian": "[\u0400-\u04ff]", "greek": "[\u0370-\u03ff]", "arabic": "[\u0600-\u06ff]"}
_MORE_STOP_WORDS = {
    "english": "am been can could did do does from had has have he her him his how i its me my our s she should "
    "so t them us we were what when where which who whom whose why would you your",
    "spanish": "cómo cuál cuáles cuándo cuánta cuántas cuánto cuántos dónde quién quiénes",
    "russian": "каким каких каков какова каково какое каком какие какую кем сколько",
}
"""Extra stop words, mostly question words. Documents seldom have them, so they would score as rare words."""
_UNSPACED_RUN = re.compile(f"[{UNSPACED}]+")
_WORD = re.compile(r"[^\W\d_]+")
_PLAIN_LETTERS = str.maketrans({"\u00ad": "", "ё": "е", "İ": "I"})  # noqa: RUF001
_SAMPLE, _PREFIX_LENGTH, _DECAY = 600, 5, 0.85
_CODE = re.compile(r"(?<![^\W_])[^\W_]+(?:[-\u2010-\u2013_/.][^\W_]+)+|\b[^\W\d_]*\d[^\W_]*")
"""A code or a compound, such as HX-4431, HX4431 or Wi-Fi."""
_LETTERS_OR_DIGITS = re.compile(r"\d+|[^\W\d_]+")


def terms(text: str, language: str) -> list[str]:
    """A text's terms: each word's stem, and its prefix, which matches where the stemmer fails or accents are
    missing.

    A script without spaces gives each character, and each pair of characters.
    """
    found: list[str] = []
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_PLAIN_LETTERS)
        for run in _UNSPACED_RUN.findall(text):
            found += [*run, *map("".join, pairwise(run))]
        text = _UNSPACED_RUN.sub(" ", text)
    codes = _CODE.findall(" ".join(filterfalse(str.isalpha, text.split())))
    text = " ".join([text, *map(_other_spellings, codes)])
    words, stems = _analyzers(language)
    prefixes = [f"{word[:_PREFIX_LENGTH] if word.isalpha() else word}*" for word in words.analyze(text)]
    return found + stems.analyze(text) + prefixes


def _other_spellings(code: str) -> str:
    """A code's other spellings: HX-4431 is also HX4431 and HX 4431. But 39.90 isn't 3990."""
    pieces, written = _LETTERS_OR_DIGITS.findall(code), re.findall(r"[^\W_]+", code)
    joined = [] if code.replace(".", "").isdecimal() and code.count(".") < 2 else ["".join(pieces)]
    return " ".join(each for each in (*joined, *pieces) if each not in written)


def guess_language(text: str, among: Collection[str] = ()) -> str | None:
    """Guess a language from the start of a text, or return None.

    A guess needs two telling words, or only one when choosing `among` given languages.
    """
    sample = text[:_SAMPLE].lower()
    votes = Counter(language for word in _WORD.findall(sample) for language in _languages_of(word))
    ranked = sorted(
        (language for language in votes if (language in among if among else votes[language] > 1)), key=_rank
    )
    return max(ranked, key=votes.__getitem__, default=None)


def _rank(language: str) -> int:
    return [*_BY_STOP_WORDS, *_BY_SCRIPT].index(language)


def _languages_of(word: str) -> Collection[str]:
    """The languages that a word is evidence of, by its script or as a stop word."""
    if not word.isascii():
        for language, letter in _BY_SCRIPT.items():
            if re.match(letter, word):
                return [language]
    return _stop_word_languages(word) if len(word) <= 4 else ()


@lru_cache(maxsize=2**14)
def _stop_word_languages(word: str) -> tuple[str, ...]:
    return tuple(language for language in _BY_STOP_WORDS if not _analyzers(language)[0].analyze(word))


@cache
def _analyzers(language: str) -> tuple[TextAnalyzer, TextAnalyzer]:
    """A language's two analyzers: one gives words and the other stems. Both drop stop words."""

    def analyzer(*last: Filter) -> TextAnalyzer:
        filters = [Filter.remove_long(80), Filter.lowercase()]
        filters += [Filter.stopword(language)] if language in _BY_STOP_WORDS else []
        filters.append(Filter.custom_stopword(_MORE_STOP_WORDS.get(language, "").split()))
        builder = TextAnalyzerBuilder(Tokenizer.simple())
        for each in (*filters, *last, Filter.ascii_fold()):
            builder = builder.filter(each)
        return builder.build()

    return analyzer(), analyzer(Filter.stemmer(language))


def query_terms(query: str, languages: Collection[str]) -> list[str]:
    """A query's terms, given the corpus's `languages`. If its language can't be guessed, it is analysed in each."""
    guessed = guess_language(query, languages)
    return [*dict.fromkeys(t for each in ([guessed] if guessed else languages) for t in terms(query, each))]


def earlier_terms(
    earlier: Sequence[str], languages: Collection[str], own: Collection[str]
) -> dict[str, float]:
    """The terms of earlier messages, weighted less with age. The current message's `own` terms are left out."""
    weights: dict[str, float] = {}
    for age, text in enumerate(earlier):
        weights = dict.fromkeys(query_terms(text, languages), _DECAY**age) | weights
    return {term: weight for term, weight in weights.items() if term not in own}
