"""Gives each agent a version: a digest of its team's settings, and of its pack's code and documents."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from aw_serve.packs.listing import Listing, PackFiles


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def set_versions(pack: PackFiles) -> None:
    pack.documents = _digest(sorted(_documents(pack)))
    code = _digest(sorted((path.as_posix(), source) for path, source in pack.code.items()))
    for listing in pack.listings:
        team = [settings for each in _team_of(listing, pack) if (settings := each.file or each.spec)]
        listing.version = _digest(
            [
                code,
                pack.documents,
                [each.model_dump_json(exclude_none=True, exclude={"rollout"}) for each in team],
            ]
        )


def _team_of(first: Listing, pack: PackFiles) -> list[Listing]:
    team = [first]
    for each in team:
        named = each.spec.colleagues if each.spec else ()
        team += [other for other in pack.listings if other.agent_id in named and other not in team]
    return team


def _documents(pack: PackFiles) -> Iterator[tuple[str, str]]:
    for folder in pack.document_folders:
        from aw_runtime.retrieval.documents import MAX_FILE_BYTES, files_in

        for path in files_in(folder, []):
            with suppress(OSError):
                if path.is_file() and (stat := path.stat()).st_size <= MAX_FILE_BYTES:
                    yield (
                        path.relative_to(pack.folder).as_posix(),
                        _content(path, stat.st_ino, stat.st_ctime_ns),
                    )


@lru_cache(maxsize=50_000)
def _content(path: Path, *_unchanged: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
