"""Reads CSV and TSV."""

import csv
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from io import StringIO
from itertools import islice

from aw_runtime.documents.parts import Part, UnreadableFile, decode_lines
from aw_runtime.documents.tables import table

_SEPARATORS = "\t;|,"
"""A tie goes to the earlier separator. The comma is last, since values often contain one."""
_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 100, 100_000


def read(data: bytes) -> Iterator[Part]:
    text = decode_lines(data)
    first, _, rest = text.partition("\n")
    if first.startswith("sep=") and len(first) == 5:  # Excel's way to name the separator.
        separator, text = first[4], rest
    else:
        separator = max(_SEPARATORS, key=lambda each: _count_even_rows(text[:_SAMPLE_CHARACTERS], each))
    return table(dict(enumerate(row)) for row in _rows(text, separator))


def _rows(text: str, separator: str) -> list[list[str]]:
    lines = text.split("\n")
    if len(counts := {line.count(separator) for line in lines if line}) == 1 and 0 not in counts:
        # Every line has as many separators, so each line is a row, whatever its quotation marks.
        return [_cells(line, separator) for line in lines]
    try:
        rows = [*csv.reader(StringIO(text), delimiter=separator, skipinitialspace=True)]
    except csv.Error:
        raise UnreadableFile(
            "a cell has over 131,072 characters, or a quotation mark is never closed"
        ) from None
    if rows and text.count('"') % 2 and any(cell.count("\n") > 1 for cell in rows[-1]):
        raise UnreadableFile(f"a quotation mark in row {len(rows)} is never closed; close or double it")
    return rows


def _cells(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return line.split(separator)


def _count_even_rows(sample: str, separator: str) -> int:
    """How many rows this separator cuts into the same number of cells."""
    widths: Counter[int] = Counter()
    with suppress(csv.Error):
        widths.update(map(len, islice(csv.reader(StringIO(sample), delimiter=separator), _SAMPLE_ROWS)))
    return max((count for width, count in widths.items() if width > 1), default=0)
