"""Reads a PDF's text, and the values in its forms."""

import logging
import re
import unicodedata
from collections.abc import Iterator
from io import BytesIO
from typing import Any

import pypdf

from aw_runtime.core.values import clean
from aw_runtime.documents.parts import Omission, Page, Part, UnreadableFile

_HYPHENATED = re.compile(r"(?<=[^\W\d_]{2})[-\u00ad] ?\n(?=[a-zß-öø-ÿа-я]{2})")
_DRAWN_TWICE = re.compile(r"^(?=.*[^\W\d_]{6})(?: *(\S)\1)+ *$", re.MULTILINE)
"""A line in simulated bold, where each letter was drawn again a little to the side."""
_NOT_WORDS = re.compile(
    r"[\0-\x08\x0e-\x1f\x7f-\x9f\ufffd]|[\ue000-\uf8ff]{2,}|[\xa1-\xff]{5,}"  # Codes, and signs in place of letters
    r"|(?<!\w)(?:/[a-zA-Z]{0,5}\d+){4,}|\(cid:\d+\)"  # Glyph names
)
"""The text that is extracted from a font that doesn't map its glyphs to letters."""
_LIGATURES = {0: "", **{code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}}
"""Replaces ligatures, such as the one for "fi", with their letters."""
_RULES = re.compile(r"(\W|_)\1{2,}|\s")

logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # pypdf logs each defect that it can read past.


def read(data: bytes) -> Iterator[Part]:
    try:
        whole = [*pypdf.PdfReader(BytesIO(data)).pages]
        pages = [(clean(page.extract_text()), _form_values(page)) for page in whole]
    except pypdf.errors.FileNotDecryptedError:
        raise UnreadableFile("it needs a password; save it without one") from None
    garbled = [number for number, (text, _) in enumerate(pages, 1) if _is_garbled(text)]
    blank = sum(not (text.strip() or values) for text, values in pages)
    if blank + len(garbled) == len(pages):
        cause = "its text doesn't come out as words;" if garbled else "it has no text; if it is a scan,"
        raise UnreadableFile(f"{cause} run OCR on it")
    if garbled:
        yield Omission(
            f"the text of page {', '.join(map(str, garbled))} doesn't come out as words; run OCR on it"
        )
    if 2 * blank > len(pages):
        yield Omission(f"{blank} of its {len(pages)} pages have no text; if they are scans, run OCR on it")
    elif scans := [n for n, page in enumerate(whole, 1) if not "".join(pages[n - 1]).strip() and page.images]:
        yield Omission(f"page {', '.join(map(str, scans))} is only a picture; if it is a scan, run OCR on it")
    for number, (text, values) in enumerate(pages, 1):
        yield Page(number)
        if number not in garbled:
            text = _DRAWN_TWICE.sub(lambda line: re.sub(r"(.)\1", r"\1", line[0]), text.translate(_LIGATURES))
            yield _HYPHENATED.sub("", text)
        yield values


def _is_garbled(text: str) -> bool:
    size, words = len(_RULES.sub("", text)), re.findall("[A-Za-z]+", text)
    if sum(map(len, _NOT_WORDS.findall(text))) > size / 8:
        return True
    letters = sum(map(len, words))
    if letters > max(100, size * 0.8):  # Each letter stands apart, or there are no spaces.
        return not 1.2 < letters / len(words) < 30
    return size > 20 and sum(map(str.isalnum, text)) < size / 3


def _form_values(page: pypdf.PageObject) -> str:
    """A line for each form field that has a value, and for each text that was typed onto the page."""
    lines = []
    for note in (each.get_object() for each in page.annotations or ()):
        if not isinstance(note, pypdf.generic.DictionaryObject):
            continue
        if note.get("/Subtype") == "/FreeText":
            lines.append(_text_of(note.get_inherited("/Contents")))
        elif note.get("/Subtype") == "/Widget" and (value := _text_of(note.get_inherited("/V"))):
            lines.append(f"{_text_of(note.get_inherited('/TU') or note.get_inherited('/T'))}: {value}")
    return clean("\n".join(dict.fromkeys(lines)))


def _text_of(value: Any) -> str:
    value = value.get_object() if value is not None else None
    if isinstance(value, list):
        return ", ".join(map(_text_of, value))
    if isinstance(value, pypdf.generic.NameObject):  # A tick box's state, such as /Yes or /Off.
        return value.removeprefix("/")
    return value.strip() if isinstance(value, str) else ""
