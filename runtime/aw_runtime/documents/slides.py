"""Reads a PowerPoint presentation."""

from collections.abc import Iterable, Iterator
from io import BytesIO
from itertools import product
from typing import Any

import pptx
from defusedxml.ElementTree import fromstring
from pptx.shapes.group import GroupShape

from aw_runtime.documents.number_formats import as_shown
from aw_runtime.documents.parts import Heading, Page, Part, Row
from aw_runtime.documents.tables import Cells, table


def read(data: bytes) -> Iterator[Part]:
    for number, slide in enumerate(pptx.Presentation(BytesIO(data)).slides, 1):
        if slide.element.get("show") in ("0", "false"):
            continue
        yield Page(number)
        if (title := slide.shapes.title) is not None and title.has_text_frame:
            yield Heading(1, " ".join(title.text.split()))
        yield from _shapes(shape for shape in slide.shapes if shape != title)
        for link in slide.part.rels.values():
            if link.reltype.endswith("/diagramData"):  # SmartArt, which python-pptx doesn't read.
                paragraphs = fromstring(link.target_part.blob).iterfind(".//{*}p")
                yield "\n".join("".join(paragraph.itertext()) for paragraph in paragraphs)
        if slide.has_notes_slide and (notes := slide.notes_slide.notes_text_frame):
            yield notes.text.replace("\v", "\n")


def _shapes(shapes: Iterable[Any]) -> Iterator[Part]:
    for shape in sorted(shapes, key=lambda shape: (shape.top or 0, shape.left or 0)):
        if isinstance(shape, GroupShape):
            yield from _shapes(shape.shapes)
        elif shape.has_text_frame:
            yield shape.text_frame.text.replace("\v", "\n")
        elif getattr(shape, "has_table", False):
            yield from _table(shape.table)
        elif getattr(shape, "has_chart", False):
            yield from _chart(shape.chart)


def _table(grid: Any) -> Iterator[Row]:
    cells = [[*row.cells] for row in grid.rows]
    rows: list[Cells] = [{} for _ in cells]
    for number, row in enumerate(cells):
        for column, cell in enumerate(row):
            if column not in rows[number]:  # Otherwise the cell is covered by a merged one.
                down = range(number, min(number + cell.span_height, len(rows)))
                for below, place in product(down, range(column, min(column + cell.span_width, len(row)))):
                    rows[below][place] = cell.text
    return table(rows)


def _chart(chart: Any) -> Iterator[Part]:
    if chart.has_title:
        yield chart.chart_title.text_frame.text
    for plot in chart.plots:
        for series in plot.series:
            points = zip(plot.categories, series.values, strict=False)
            yield Row(f"{series.name}: " + "; ".join(f"{name}: {as_shown(value)}" for name, value in points))
