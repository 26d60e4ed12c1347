"""Writes a table as rows that can each be understood alone, since a passage may hold only a few of them.

A row is written with its columns' names, as `Item: Lamp; Net: 5`. A wrong name is worse than none, so where the
header is in doubt a row is written as `Lamp | 5`, and each passage repeats the rows that may be its header.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from statistics import median_high

from aw_runtime.documents.parts import Row

Cells = dict[int, str]
"""A row's texts, by column."""

_NUMERIC = re.compile(r"(?!(19|20)\d\d(-\d\d){0,2}$)([A-Z]{3} |\W*)\d")
"""The start of an amount, such as 39.90, EUR 5 or 3-5 days. Years and dates don't count, since they name columns."""
_MAX_TITLE_ROWS, _MAX_CONTEXT_LINE = 10, 300


def table(cells: Iterable[Cells], *, has_header: bool = False) -> Iterator[Row]:
    """Yield a table's rows. `has_header` means that the file marks the first row as one. An empty row is a gap."""
    rows, gaps = _rows_and_gaps(cells)
    width = median_high([len(row) for row in rows if not _is_title(row)] or [1])
    top = 0 if has_header else _count_titles(rows, gaps, width)
    yield from (Row(" | ".join(dict.fromkeys(row.values()))) for row in rows[:top])
    if top == len(rows):
        return
    columns = sorted({column for row in rows[top:] for column in row})
    names, start = _header(rows, top)
    named = has_header or _is_header(names, rows[start:], width)
    headers = [_in_columns(names, columns)]
    title = " ".join(dict.fromkeys(rows[top - 1].values())) if top else ""
    yield Row(headers[0], _context([title]))
    if not named and len(names) < width:  # The real header may be a little further down.
        headers += [_in_columns(row, columns) for row in rows[start : start + 3] if not _amounts(row)]
    above, after_gap, spaced = names, False, len(gaps) > max(3, len(rows) * 0.8)
    for number, row in enumerate(rows[start:], start):
        after_gap |= number in gaps and not spaced
        if _is_title(row) and columns[0] in row and width > 1:  # As "Europe" is, above its countries.
            yield Row(title := row[columns[0]], _context(headers))
            continue
        if not has_header and row != names and _may_be_a_header(row, above, after_gap):
            named, headers = False, [headers[0], _in_columns(row, columns)]
        if named or (_is_title(row) and not row.keys() & names.keys()):
            fields = (f"{names[c]}: {text}" if c in names else text for c, text in row.items())
            yield Row("; ".join(fields), _context([title]))
        else:
            yield Row(_in_columns(row, columns), _context([*headers, title]))
        above, after_gap = row, False


def _rows_and_gaps(cells: Iterable[Cells]) -> tuple[list[Cells], set[int]]:
    """The rows that have text, and the numbers of those that follow a gap."""
    rows, gaps = list[Cells](), set[int]()
    for given in cells:
        if row := {
            column: " ".join(given[column].split()) for column in sorted(given) if given[column].strip()
        }:
            rows.append(row)
        else:
            gaps.add(len(rows))
    return rows, gaps


def _count_titles(rows: list[Cells], gaps: set[int], width: int) -> int:
    """Count the title rows above the header.

    A title row has one text, or is much narrower than the table, or is narrower and has a gap below it.
    """
    for number, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        if not (_is_title(row) or 2 * len(row) < width or (len(row) < width and number + 1 in gaps)):
            return number
    return min(len(rows), _MAX_TITLE_ROWS)


def _header(rows: list[Cells], top: int) -> tuple[Cells, int]:
    """The columns' names, and the number of the first row below them.

    "Price" may span "net" and "gross" in the next row. That row then has no first cell of its own.
    """
    names, below = rows[top], rows[top + 1] if top + 2 < len(rows) else None
    spans = any(one == other for one, other in pairwise(names.values()))
    if (
        below
        and spans
        and not _amounts(below)
        and below.get(first := min(names), names[first]) == names[first]
    ):
        stacked = {c: filter(None, (names.get(c), below.get(c))) for c in sorted(names | below)}
        return {column: " ".join(dict.fromkeys(texts)) for column, texts in stacked.items()}, top + 2
    return names, top + 1


def _is_header(names: Cells, body: list[Cells], width: int) -> bool:
    """Whether `names` is a header: it has no amounts, and names each column but perhaps the first."""
    used = {column for row in body[:3] if not _is_title(row) for column in row}
    unnamed = {column for column in used - names.keys() if column > min(names)}
    # Two columns are often keys and values, with no header, unless they list amounts.
    return not (_amounts(names) or unnamed) and (width > 2 or (len(body) > 1 and all(map(_amounts, body))))


def _may_be_a_header(row: Cells, above: Cells, after_gap: bool) -> bool:
    """Whether another table may start here: the row has no amounts, and follows a gap or a row with several."""
    return not _amounts(row) and (after_gap or len({row[c] for c in _amounts(above) if c in row}) > 1)


def _is_title(row: Cells) -> bool:
    """Whether the row has just one text, which may span several cells."""
    return len(set(row.values())) == 1 and not (len(row) > 1 and _amounts(row))


def _amounts(row: Cells) -> set[int]:
    """The columns in which the row has an amount."""
    return {column for column, text in row.items() if len(text) < 40 and _NUMERIC.match(text)}


def _in_columns(row: Cells, columns: list[int]) -> str:
    return " | ".join(row.get(column, "") for column in columns).rstrip(" |")


def _context(lines: list[str]) -> str:
    return "\n".join(line[:_MAX_CONTEXT_LINE] for line in lines if line)[: 3 * _MAX_CONTEXT_LINE]
