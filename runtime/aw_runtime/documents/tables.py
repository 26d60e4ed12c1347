"""Writes a table as rows that can each be understood alone, since a passage may hold only a few of them."""

import re
from collections.abc import Iterable, Iterator
from itertools import takewhile
from statistics import median_high

from aw_runtime.documents.parts import Row

Cells = dict[int, str]
"""A row's texts, by column."""

_AMOUNT = re.compile(r"(?!(19|20)\d\d(-\d\d){0,2}$)([A-Z]{3} |\W*)\d[\d.,' -]*( [^\W\d]{1,3}|\W*)")
"""A number, with any currency or unit. A year or a date is none, since those often name columns."""
_MOST_PREAMBLE_ROWS, _MOST_HEADER_ROWS, _LONGEST_LEAD = 10, 3, 500


def table(rows: Iterable[Cells], *, has_header: bool = False) -> Iterator[Row]:
    """Without `has_header`, the rows may start with titles, have no header, or be several tables."""
    tidy = [{c: " ".join(row[c].split()) for c in sorted(row) if row[c].strip()} for row in rows]
    for each in _separate_tables(tidy):
        yield from _rows_of(each, has_header)
        has_header = False


def _separate_tables(rows: list[Cells]) -> Iterator[list[Cells]]:
    """A new table starts after a gap, with words in a column that had amounts, or with a wider row than any yet."""
    current: list[Cells] = []
    last: Cells = {}
    after_gap = None
    for row in rows:
        if not row:
            after_gap = len(current) if after_gap is None else after_gap
            continue
        if not _is_title(row):
            wider = len(current) <= _MOST_PREAMBLE_ROWS and all(len(row) > len(each) for each in current)
            if after_gap and last and not _amounts(row) and (wider or _amounts(last) & row.keys()):
                yield current[:after_gap]
                del current[:after_gap]
            last, after_gap = row, None
        current.append(row)
    if current:
        yield current


def _rows_of(rows: list[Cells], has_header: bool) -> Iterator[Row]:
    width = median_high([len(row) for row in rows if not _is_title(row)] or [1])
    titles = [*takewhile(lambda row: not has_header and (_is_title(row) or 2 * len(row) < width), rows)]
    yield from (Row(_as_title(row)) for row in titles)
    if len(titles) == len(rows):
        return
    names, body = _split_header(rows[len(titles) :])
    columns = sorted({column for row in rows[len(titles) :] for column in row})
    header, title = _in_columns(names, columns), _as_title(titles[-1]) if titles else ""
    yield Row(header, title[:_LONGEST_LEAD])
    named = has_header or _is_header(names, body)
    for row in body:
        if _is_title(row) and columns[0] in row and width > 1:
            yield Row(title := _as_title(row), header[:_LONGEST_LEAD])  # As "Europe", above its countries.
        elif named:
            fields = (f"{names[c]}: {text}" if c in names else text for c, text in row.items())
            yield Row("; ".join(fields), title[:_LONGEST_LEAD])
        else:  # The first row may or may not be a header. It is repeated, and the model can tell.
            yield Row(_in_columns(row, columns), f"{header[:_LONGEST_LEAD]}\n{title[:200]}".strip())


def _split_header(rows: list[Cells]) -> tuple[Cells, list[Cells]]:
    """A name that spans columns, as "Price" does above "net" and "gross", is joined to the names below it."""
    names, used = rows[0], 1
    for row in rows[1 : min(_MOST_HEADER_ROWS, len(rows) - 1)]:
        if used == 1 and min(row) > min(names) and row.keys() - names.keys() and not _amounts(row):
            # A CSV file has a merged cell's text only in its first column.
            names = names | {c: names[max(each for each in names if each <= c)] for c in row}
        if _amounts(row) or not any(name == names.get(column + 1) for column, name in names.items()):
            break
        stacked = {c: dict.fromkeys(filter(None, (names.get(c), row.get(c)))) for c in names | row}
        names, used = {column: " ".join(texts) for column, texts in stacked.items()}, used + 1
    return names, rows[used:]


def _is_header(names: Cells, body: list[Cells]) -> bool:
    """Two columns are often keys and values, with no header, unless they list amounts."""
    listing = len(body) > 1 and all(map(_amounts, body))
    return not _amounts(names) and (len(names) > 2 or listing)


def _is_title(row: Cells) -> bool:
    """The row has one text, which may span several cells."""
    return len(set(row.values())) == 1 and not (len(row) > 1 and _amounts(row))


def _as_title(row: Cells) -> str:
    return " ".join(dict.fromkeys(row.values()))


def _amounts(row: Cells) -> set[int]:
    return {column for column, text in row.items() if len(text) < 40 and _AMOUNT.fullmatch(text)}


def _in_columns(row: Cells, columns: list[int]) -> str:
    return " | ".join(row.get(column, "") for column in columns).rstrip(" |")
