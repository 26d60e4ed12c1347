"""Reads an Excel workbook as a person sees it: without its hidden sheets, rows and columns."""

import warnings
from collections.abc import Iterator
from io import BytesIO
from itertools import product
from typing import Any

import openpyxl
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from aw_runtime.documents.number_formats import as_shown
from aw_runtime.documents.parts import Heading, Omission, Part
from aw_runtime.documents.tables import Cells, table

_MAX_MERGED_CELLS = 100_000

warnings.filterwarnings("ignore", module="openpyxl")  # openpyxl warns of each feature that saving would lose.


class _Parser(WorkSheetParser):  # type: ignore[misc]
    """openpyxl's private parser, which gives only the cells that a sheet stores.

    The public readers either create every cell up to the sheet's far corner, or don't say what is hidden or
    merged.
    """

    uncalculated = 0
    placeholders: tuple[object, ...] = (None,)
    """The values that a formula has if no program has calculated it."""

    def parse_cell(self, element: Any) -> dict[str, Any]:
        cell: dict[str, Any] = super().parse_cell(element)
        is_formula = element.get("t") != "str" and element.find(FORMULA_TAG) is not None
        if is_formula and cell["value"] in self.placeholders:
            self.uncalculated, cell["value"] = self.uncalculated + 1, None
        return cell


def read(data: bytes) -> Iterator[Part]:
    book: Any = openpyxl.load_workbook(BytesIO(data), read_only=True, data_only=True, keep_links=False)
    archive = book._archive
    never_calculated = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
    tables = (archive.read(name) for name in archive.namelist() if name.startswith("xl/tables/"))
    a_table_is_filtered = any(b"filterColumn" in each for each in tables)
    for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
        with sheet._get_source() as source:
            formats = book._date_formats, book._timedelta_formats
            parser = _Parser(source, sheet._shared_strings, True, book.epoch, *formats)
            parser.placeholders = (None, 0) if never_calculated else (None,)
            rows = {number: _texts(sheet, cells) for number, cells in parser.parse()}
        if any(rows.values()):
            _spread_merged(rows, parser)
            yield Heading(1, sheet.title)
            yield from table(_visible(rows, parser, a_table_is_filtered))
        if parser.uncalculated:
            yield Omission(
                f"formulas in the sheet {sheet.title} have no stored value; open it in Excel and save it again"
            )


def _texts(sheet: Any, stored: list[dict[str, Any]]) -> Cells:
    cells = (ReadOnlyCell(sheet, **cell) for cell in stored if cell["value"] is not None)
    return {cell.column: _text_of(cell) for cell in cells}


def _text_of(cell: Any) -> str:
    text = as_shown(cell.value, cell.number_format or "General")
    return f"~~{text}~~" if cell.parent.parent._fonts and cell.font.strike else text


def _spread_merged(rows: dict[int, Cells], parser: Any) -> None:
    """Give a merged cell's text to each cell that it covers, as a region's name covers several rows."""
    room = _MAX_MERGED_CELLS
    for area in parser.merged_cells.mergeCell if parser.merged_cells else ():
        down, across = range(area.min_row, area.max_row + 1), range(area.min_col, area.max_col + 1)
        text = rows.get(area.min_row, {}).get(area.min_col)
        if text and len(down) * len(across) <= room:
            room -= len(down) * len(across)
            for row, column in product(down, across):
                if rows.get(row):
                    rows[row][column] = text


def _visible(rows: dict[int, Cells], parser: Any, a_table_is_filtered: bool) -> Iterator[Cells]:
    """Yield the visible rows, and an empty row for each gap. Rows that a filter may have hidden count as visible."""
    own_filter = getattr(getattr(parser, "auto_filter", None), "filterColumn", None)
    filtered = own_filter or (a_table_is_filtered and parser.tables.tablePart)
    spans = (each for each in parser.column_dimensions.values() if _is_hidden(each))
    hidden = {
        column for each in spans for column in range(int(each["min"]), min(int(each["max"]), 2**14) + 1)
    }
    for number, row in rows.items():
        if number - 1 not in rows:
            yield {}
        if filtered or not _is_hidden(parser.row_dimensions.get(str(number), {})):
            yield {column: text for column, text in row.items() if column not in hidden}


def _is_hidden(dimension: dict[str, str]) -> bool:
    """Whether a row or column is hidden. One in a collapsed group doesn't count as hidden."""
    return dimension.get("hidden") in ("1", "true") and dimension.get("outlineLevel", "0") == "0"
