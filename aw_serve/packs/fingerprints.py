"""Fingerprints packs' files by `stat`, to detect changes. Other files, such as those that tools write, are ignored.

File watchers miss changes that matter here. inotify doesn't see a linked file change or a linked root swapped, and
the polling in `watchfiles` misses a second save within a second, and a file restored with an older time.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from aw_serve.packs.folder import AGENT_SUFFIXES, entries
from aw_serve.packs.listing import PackFiles

_SUFFIXES = (*AGENT_SUFFIXES, ".py")


def folder_fingerprint(folder: Path, packs: Iterable[PackFiles]) -> int:
    """Fingerprint every file that a reload would read, including the knowledge documents of `packs`."""
    paths: list[Path] = []
    with suppress(OSError):
        for pack in (folder, *(path for path in entries(folder) if path.is_dir())):
            with suppress(OSError):
                for path in entries(pack):
                    paths += [path] if path.suffix.lower() in _SUFFIXES else []
                    paths += path.rglob("*.py") if (path / "__init__.py").is_file() else []
    documents = (path for pack in packs for each in pack.document_folders for path in _files_in(each))
    return _fingerprint([*paths, *documents])


def _files_in(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (Path(parent, name) for name in names if not name.startswith("."))


def _fingerprint(paths: Iterable[Path]) -> int:
    found = set()
    for path in paths:
        with suppress(OSError):
            stat = path.stat()
            found.add((path, stat.st_ino, stat.st_size, stat.st_ctime_ns))
    return hash(frozenset(found))
