"""Reads plain text."""

from collections.abc import Iterator

from aw_runtime.documents.parts import Part, decode_lines


def read(data: bytes) -> Iterator[Part]:
    yield decode_lines(data)
