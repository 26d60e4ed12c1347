"""Reads a web page: its text as a browser lays it out, without scripts, styles and menus."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import filterfalse, groupby, product

import webencodings
from bs4 import BeautifulSoup, Tag
from bs4.dammit import EncodingDetector
from bs4.element import NavigableString, PageElement, PreformattedString

from aw_runtime.documents.parts import Heading, Part, Row, UnreadableFile, decode
from aw_runtime.documents.tables import Cells, table

_INVISIBLE_TAGS = {"title", "script", "style", "template", "noscript", "nav", "iframe"}
_HIDDEN = re.compile(r"display:\s*none|visibility:\s*hidden", re.IGNORECASE)
_EXPANDABLE = re.compile(r"accordion|answer|collaps|faq|panel|region|\btab(?!le)|until-found", re.IGNORECASE)
"""Matches the attributes of a hidden element that a click reveals, such as an answer in an FAQ."""
_HEADINGS = ["h1", "h2", "h3", "h4", "h5", "h6"]
_TEXT_AROUND = {
    **dict.fromkeys(("p", "ul", "ol", "dl", "blockquote", "table", "details", "hr"), ("\n\n", "\n\n")),
    **dict.fromkeys(("div", "section", "article", "header", "footer", "main", "aside", "form"), ("\n", "\n")),
    "br": ("\n", ""),
    **dict.fromkeys(("li", "dt", "dd", "tr", "summary", "address", "figcaption", "pre"), ("\n", "\n")),
    **dict.fromkeys(("td", "th", "option", "button", "label", "caption", *_HEADINGS), (" ", " ")),
    **dict.fromkeys(("s", "del", "strike"), ("~~", "~~")),  # An old price mustn't read as today's.
}
_MAX_SPANNED_CELLS, _MAX_DEPTH = 100_000, 1000


def read(data: bytes) -> Iterator[Part]:
    declared = webencodings.lookup(EncodingDetector.find_declared_encoding(data, is_html=True) or "")
    # As in a browser, a declaration that could be read as ASCII can't be right about UTF-16.
    legacy = declared and not declared.name.startswith("utf-")
    return parts_of_html(decode(data, declared.codec_info.name if legacy else "utf-8"))


def parts_of_html(html: str) -> Iterator[Part]:
    page = BeautifulSoup("<!doctype html>" + html, "lxml", huge_tree=True)
    _check_depth(page)
    if title := page.select_one("head > title"):
        yield Heading(0, " ".join(title.get_text().split()))
    for is_prose, group in groupby(_walk(page), lambda part: isinstance(part, str)):
        parts = [*group]
        yield from [_tidy("".join(map(str, parts)))] if is_prose else parts


def _check_depth(page: Tag) -> None:
    """Refuse a page that is nested too deeply, since many of Beautiful Soup's calls slow down with depth."""
    level = [page]
    for _ in range(_MAX_DEPTH):
        if not (level := [child for tag in level for child in tag.contents if isinstance(child, Tag)]):
            return
    raise UnreadableFile(f"its tags are nested over {_MAX_DEPTH:,} deep; close them")


def _walk(root: Tag, *, as_prose: bool = False) -> Iterator[Part]:
    """Yield the parts under a tag.

    This keeps its own stack, since unclosed tags can nest past the recursion limit.
    """
    stack: list[PageElement | str] = [*reversed(root.contents)]
    while stack:
        node = stack.pop()
        if isinstance(node, NavigableString):
            # Comments are dropped.
            yield "" if isinstance(node, PreformattedString) else re.sub(r"\s+", " ", node)
        elif isinstance(node, str):
            yield node
        elif not isinstance(node, Tag) or _is_invisible(node):
            continue
        elif node.name in _HEADINGS and not as_prose:
            yield Heading(int(node.name[1]), _text_of(node))
        elif node.name == "table" and not as_prose and not _is_layout(node):
            yield from _table(node)
        else:
            before, after = _TEXT_AROUND.get(node.name, ("", ""))
            if "line-through" in str(node.get("style")):
                before, after = f"{before}~~", f"~~{after}"
            yield before + _own_text(node)
            stack += [after, *reversed(_content(node))]


def _is_invisible(tag: Tag) -> bool:
    if tag.name in _INVISIBLE_TAGS or tag.get("type") in ("hidden", "password"):
        return True
    hidden = tag.has_attr("hidden") or _HIDDEN.search(str(tag.get("style")))
    return bool(hidden and not _EXPANDABLE.search(str(tag.attrs)))


def _own_text(tag: Tag) -> str:
    """The text that stands for the tag itself, such as a checkbox's state, a picture's label or a separator."""
    if tag.name == "input" and tag.get("type") in ("checkbox", "radio"):
        return " [x] " if tag.has_attr("checked") else " [ ] "
    if tag.name == "option":
        return "[x] " * tag.has_attr("selected")
    if tag.name == "svg":
        return f" {tag.title.get_text() if tag.title else tag.get('aria-label', '')} "
    if not tag.contents:  # A picture, an icon or a field.
        label = tag.get("alt") or tag.get("aria-label") or (tag.name == "input" and tag.get("value"))
        return f" {label} " if label else ""
    if tag.name == "sup" and next(tag.strings, "")[:1].isdigit():
        return "^"  # Otherwise 39 with a raised 90 would read as 3990.
    return " " * _is_styled_apart(tag)


def _is_styled_apart(tag: Tag) -> bool:
    """Whether only styling separates this span from the one before it, as shops often separate cents from euros."""
    before = tag.previous_sibling
    if not (isinstance(before, Tag) and tag.name == before.name == "span"):
        return False
    edges = (last if isinstance(last := tag.previous_element, str) else "")[-1:] + next(tag.strings, "")[:1]
    return tag.get("class") != before.get("class") and edges.isalnum() and not edges.isalpha()


def _content(tag: Tag) -> list[PageElement | str]:
    if tag.name in ("pre", "svg"):
        return [tag.get_text()] * (tag.name == "pre")
    if tag.name in ("ol", "ul"):
        for number, item in enumerate(tag.find_all("li", recursive=False), _number(tag, "start")):
            item.insert(0, f"{number}. " if tag.name == "ol" else "- ")
    return [*tag.contents]


def _is_layout(tag: Tag) -> bool:
    """Whether the table only lays out a page, or has cells inside each other because of an unclosed tag."""
    if tag.get("role") == "presentation" or tag.find(["table", "h1", "h2"]):
        return True
    return any(part.find(["tr", part.name]) for part in tag.find_all(["tr", "td", "th"]))


def _table(tag: Tag) -> Iterator[Row]:
    grid: defaultdict[int, Cells] = defaultdict(dict)
    rows, spanned = [row for row in tag.find_all("tr") if not _is_invisible(row)], 0
    for number, row in enumerate(rows):
        column = 0
        for cell in filterfalse(_is_invisible, row.find_all(["td", "th"])):
            while column in grid[number]:
                column += 1
            down = range(number, min(number + _number(cell, "rowspan"), len(rows)))
            across = range(column, column + min(_number(cell, "colspan"), 1000))
            if (spanned := spanned + len(down) * len(across) - 1) > _MAX_SPANNED_CELLS:
                raise UnreadableFile("a table has too many merged cells")
            text = _text_of(cell)
            for row_number, place in product(down, across):
                grid[row_number][place] = text
    if tag.caption:
        yield Row(_text_of(tag.caption))
    is_header = bool(rows) and not rows[0].td and len(rows[0].find_all("th")) > 1
    yield from table((grid[number] for number in range(len(rows))), has_header=is_header)


def _number(tag: Tag, attribute: str) -> int:
    value = str(tag.get(attribute, "")).strip()
    return max(1, int(value)) if value.isdecimal() and len(value) < 9 else 1


def _text_of(tag: Tag) -> str:
    return " ".join("".join(map(str, _walk(tag, as_prose=True))).split())


def _tidy(text: str) -> str:
    lines = (" ".join(line.split()) for line in text.split("\n"))
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip()
