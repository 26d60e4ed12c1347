"""Reads Markdown. Prose stays as it was written, and only headings, tables and HTML are taken apart."""

import re
from collections.abc import Iterator

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from aw_runtime.documents.html import parts_of_html
from aw_runtime.documents.parts import Heading, Part, decode_lines, without_inline_data
from aw_runtime.documents.tables import table

_FRONT_MATTER = re.compile(r"(---|\+\+\+)[ \t]*\n(?=(?:#.*\n)*[\w -]+[:=])((?s:.*?)\n)\1[ \t]*(?:\n|\Z)")
_CODE_OR_COMMENT = re.compile(r"(```.*?```|`[^`\n]+`)|<!--.*?-->", re.DOTALL)
_BAR = re.compile(r"(?<!\\)\|")
_TITLE = re.compile(r"^title ?[:=][ \t]*(.+)\n", re.MULTILINE)


def read(data: bytes) -> Iterator[Part]:
    text = _CODE_OR_COMMENT.sub(r"\1", without_inline_data(decode_lines(data)))
    if front := _FRONT_MATTER.match(text):
        text = text[front.end() :]
        if title := _TITLE.search(front[2]):
            yield Heading(0, title[1].strip(" \"'"))
        yield _TITLE.sub("", front[2], 1)
    lines, done = text.split("\n"), 0
    parser = MarkdownIt("commonmark").enable("table").disable("inline")
    for node in SyntaxTreeNode(parser.parse(text)).walk(include_self=False):
        if node.map and (parts := _parts_of(node, lines[slice(*node.map)])) is not None:
            yield "\n".join(lines[done : node.map[0]])
            yield from parts
            done = node.map[1]
    yield "\n".join(lines[done:])


def _parts_of(node: SyntaxTreeNode, lines: list[str]) -> Iterator[Part] | None:
    """The parts of a heading or a table. None for prose."""
    if node.type == "heading":
        return iter([Heading(int(node.tag[1]), _text_of(node))])
    if node.type == "table":
        rows = [
            dict(enumerate(map(_text_of, row.children))) for group in node.children for row in group.children
        ]
        for number, line in enumerate(lines[2:], 1):
            if len(_BAR.split(line.strip(" >|"))) > len(rows[0]):  # The parser has dropped its last cells.
                rows[number] = {0: line}
        return table(rows, has_header=any(rows[0].values()))
    if node.type == "html_block" and re.search(r"<table\b", node.content, re.IGNORECASE):
        return parts_of_html(node.content)
    return None


def _text_of(node: SyntaxTreeNode) -> str:
    return node.children[0].content
