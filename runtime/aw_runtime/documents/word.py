"""Reads a Word document."""

import re
import zipfile
from collections.abc import Iterator
from io import BytesIO
from xml.etree.ElementTree import Element, tostring

import mammoth
from defusedxml.ElementTree import fromstring

from aw_runtime.documents.html import parts_of_html
from aw_runtime.documents.parts import Part

_STYLES = "p[style-name='Title'] => h1:fresh"
_MARGINS = re.compile(r"word/(header|footer)\d*\.xml")
_FIELD_TAG = re.compile(rb"</?w:fldSimple\b(?:[^>\"]|\"[^\"]*\")*>")
_NOTE = re.compile(r'<li id="((?:foot|end)note-[^"]+)">(.*?↑</a>(?:</\w+>)*?)</li>', re.DOTALL)
_NOTE_MARK = re.compile(r'<sup><a href="#((?:foot|end)note-[^"]+)"[^>]*>[^<]*</a></sup>')


def read(data: bytes) -> Iterator[Part]:
    with zipfile.ZipFile(BytesIO(data)) as archive:
        members = {name: _as_shown(archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(shown := BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    no_pictures = mammoth.images.img_element(lambda picture: {})
    converted = mammoth.convert_to_html(
        shown, style_map=_STYLES, include_embedded_style_map=False, convert_image=no_pictures
    )
    yield from parts_of_html(_with_notes_in_place(converted.value))
    # mammoth leaves out headers and footers, which often say how to get in touch, or until when a price holds.
    margins = (fromstring(content) for name, content in members.items() if _MARGINS.fullmatch(name))
    lines = (_text_of(paragraph) for margin in margins for paragraph in margin.iterfind(".//{*}p"))
    yield "\n".join(line for line in dict.fromkeys(lines) if any(map(str.isalpha, line)))


def _as_shown(member: bytes) -> bytes:
    """Remove hidden text, which mammoth would read, and unwrap fields such as a table's sum, which it would skip."""
    if not (member := _FIELD_TAG.sub(b"", member)).count(b"<w:vanish"):
        return member
    root = fromstring(member)
    for run in root.findall(".//{*}r"):
        mark = run.find("{*}rPr/{*}vanish")
        if mark is not None and not {"0", "false"} & {*mark.attrib.values()}:
            run.clear()
    return tostring(root)


def _with_notes_in_place(html: str) -> str:
    """Move each footnote to its mark. mammoth lists them at the end, where they would land in another passage."""
    notes = {found[1]: re.sub("<[^>]*>|↑", "", found[2]).strip() for found in _NOTE.finditer(html)}
    return _NOTE_MARK.sub(lambda mark: f" [{notes.pop(mark[1], '')}]", _NOTE.sub("", html))


def _text_of(paragraph: Element) -> str:
    return "".join(each.text or " " for each in paragraph.iter() if each.tag.endswith(("}t", "}tab"))).strip()
