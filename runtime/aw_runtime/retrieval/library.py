"""Searches a folder of documents."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from aw_runtime.core.events import Passage
from aw_runtime.engine.faults import describe
from aw_runtime.engine.parts import Query
from aw_runtime.engine.tool_types import ToolContext
from aw_runtime.engine.usercode import in_thread
from aw_runtime.retrieval.documents import read_documents
from aw_runtime.retrieval.index import LexicalIndex
from aw_runtime.retrieval.rankings import fused, interleaved
from aw_runtime.retrieval.terms import guess_language

if TYPE_CHECKING:
    from aw_runtime.retrieval.vectors import Vectors

_CANDIDATES = 50


class Corpus:
    """A folder's passages, and their index. Creating a Corpus blocks."""

    def __init__(self, folder: Path) -> None:
        documents = read_documents(folder)
        self.passages, self.warnings = documents.passages, documents.warnings
        self.index = LexicalIndex(_with_languages(self.passages))


def _with_languages(passages: list[Passage]) -> Iterator[tuple[str, str]]:
    """Pair each passage's text with its language. If that can't be guessed, the previous passage's is used."""
    language = "english"
    for passage in passages:
        language = guess_language(passage.text) or language
        yield in_full(passage), language


def in_full(passage: Passage) -> str:
    """A passage's text with its file's name and its headings, which often say best what it is about."""
    name = PurePosixPath(passage.source).stem.replace("_", " ").replace("-", " ")
    return "\n".join(filter(None, (name, passage.heading, passage.text)))


class Library:
    by_tool = False

    def __init__(self, corpus: Corpus, vectors: "Vectors | None") -> None:
        self.corpus, self.vectors = corpus, vectors

    def __str__(self) -> str:
        files = len({passage.source for passage in self.corpus.passages})
        suffix = ", with embeddings" if self.vectors else ""
        return f"{len(self.corpus.passages)} passages in {files} files{suffix}"

    async def search(
        self, query: Query, count: int, context: ToolContext
    ) -> tuple[list[Passage], str | None]:
        wanted, failure = max(count, _CANDIDATES) if self.vectors else count, None
        rankings = [await in_thread(partial(self.corpus.index.search, query, wanted))]
        try:
            if self.vectors:
                rankings.append(interleaved(await self.vectors.search(query.texts, wanted)))
        except Exception as error:
            failure = f"the search by embeddings failed, {describe(error)}"
        return [self.corpus.passages[number] for number in fused(rankings)[:count]], failure

    async def warm(self) -> str | None:
        return await self.vectors.warm() if self.vectors else None

    async def aclose(self) -> None:
        if self.vectors:
            await self.vectors.aclose()
