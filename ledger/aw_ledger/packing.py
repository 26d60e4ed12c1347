"""Makes stored values small. They are compressed, and what many journals have in common is stored once."""

import re
import zlib
from collections.abc import Iterable, Mapping
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple

from aw_ledger.errors import LedgerDamaged

_COMPRESSED = b"\0"
"""Starts a compressed value. JSON never holds this byte, so it also marks a reference to a shared part."""
_REFERENCE = re.compile(rb"\0([0-9a-f]{24})\0")
_FEWEST_BYTES = 512
"""A shorter value or part isn't worth the time."""


class Packed(NamedTuple):
    journal: bytes
    parts: dict[str, bytes]
    """The compressed parts to which the journal refers, by their digests."""


def compress(value: bytes) -> bytes:
    return value if len(value) < _FEWEST_BYTES and not value.startswith(_COMPRESSED) else _compress(value)


def _compress(value: bytes) -> bytes:
    return _COMPRESSED + zlib.compress(value, 3)


def expand(stored: bytes) -> bytes:
    try:
        return zlib.decompress(stored[1:]) if stored.startswith(_COMPRESSED) else stored
    except zlib.error:
        raise LedgerDamaged("a compressed value can't be read") from None


def pack(journal: bytes, shared: Iterable[bytes]) -> Packed:
    """Put a reference in the place of each shared part, and compress the rest."""
    parts = {}
    for part in sorted(shared, key=len, reverse=True):
        if len(part) >= _FEWEST_BYTES and part in journal:
            digest, parts[digest] = _digest_and_compress(part)
            journal = journal.replace(part, b"\0%s\0" % digest.encode())
    return Packed(_compress(journal), parts)


@lru_cache(maxsize=128)
def _digest_and_compress(part: bytes) -> tuple[str, bytes]:
    return blake2b(part, digest_size=12).hexdigest(), _compress(part)


def references_in(expanded: bytes) -> list[str]:
    return sorted({digest.decode() for digest in _REFERENCE.findall(expanded)})


def with_parts(expanded: bytes, parts: Mapping[str, bytes | None]) -> bytes:
    """The journal as it was before `pack`. A part that is missing leaves a line which can't be decoded."""
    return _REFERENCE.sub(lambda found: expand(parts.get(found[1].decode()) or b"?"), expanded)
