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


def read(data: bytes) -> Iterator[Part]:
    with zipfile.ZipFile(BytesIO(data)) as archive:
        members = {name: _without_hidden_text(archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(shown := BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    no_pictures = mammoth.images.img_element(lambda picture: {})
    converted = mammoth.convert_to_html(
        shown, style_map=_STYLES, include_embedded_style_map=False, convert_image=no_pictures
    )
    yield from parts_of_html(converted.value)
    # mammoth leaves out headers and footers, which often say how to get in touch, or until when a price holds.
    margins = (fromstring(content) for name, content in members.items() if _MARGINS.fullmatch(name))
    lines = (_text_of(paragraph) for margin in margins for paragraph in margin.iterfind(".//{*}p"))
    yield "\n".join(line for line in dict.fromkeys(lines) if any(map(str.isalpha, line)))


def _without_hidden_text(member: bytes) -> bytes:
    """mammoth would read what its author has hidden."""
    if b"<w:vanish" not in member:
        return member
    root = fromstring(member)
    for run in root.findall(".//{*}r"):
        if (mark := run.find("{*}rPr/{*}vanish")) is not None and not {"0", "false"} & {
            *mark.attrib.values()
        }:
            run.clear()
    return tostring(root)


def _text_of(paragraph: Element) -> str:
    return "".join(each.text or " " for each in paragraph.iter() if each.tag.endswith(("}t", "}tab"))).strip()
