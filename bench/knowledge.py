"""A large folder of documents: how long it takes to index and to search, and how other turns fare meanwhile."""

import asyncio
import itertools
import random
import shutil
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pptx

from aw_runtime import ToolContext
from aw_runtime.engine.parts import Query
from aw_runtime.retrieval.library import Corpus, Library
from bench.rig import HERE, TIMEOUT_SECONDS, Figures, Rig, megabytes, rig
from tests.harness.documents import docx, paragraph, pdf, saved, xlsx

COMMON = "the of and to a in is for that with on it as be by or"
ENDINGS = ["", "", "", "s", "ed", "ing", "ly", "ation"]
AGENT = "llm: {provider: mock, script: [ok]}\nknowledge: {path: help}\n"


class Prose:
    """Generates text from 50,000 made-up words, with frequencies that follow Zipf's law."""

    def __init__(self) -> None:
        self._random = random.Random(0)
        syllables = ["".join(pair) for pair in itertools.product("bcdfghklmnprstvw", "aeiou")]
        made = (self._random.choices(syllables, k=self._random.randint(2, 4)) for _ in range(50_000))
        self._words = COMMON.split() + ["".join(parts) + self._random.choice(ENDINGS) for parts in made]
        self._weights = [*itertools.accumulate(1 / rank for rank in range(1, len(self._words) + 1))]

    def words(self, count: int) -> str:
        return " ".join(self._random.choices(self._words, cum_weights=self._weights, k=count))

    def write(self, folder: Path, passages: int) -> None:
        """Write Markdown files, each with ten passages of 1,400 characters."""
        folder.mkdir(parents=True)
        for number in range(passages // 10):
            sections = (f"## {self.words(4)}\n\n{self.words(260)[:1400]}\n\n" for _ in range(10))
            (folder / f"{number}.md").write_text("".join(sections))

    def write_mixed(self, folder: Path, count: int) -> None:
        """Write files of eight formats in turn, each with about ten passages."""
        folder.mkdir(parents=True)
        for number in range(count):
            suffix, content = self._document(number % 8)
            (folder / f"{number}.{suffix}").write_bytes(
                content.encode() if isinstance(content, str) else content
            )

    def _document(self, kind: int) -> tuple[str, str | bytes]:
        texts = [self.words(260)[:1400] for _ in range(10)]
        rows = [["Item", "About", "Price"], *([self.words(2), self.words(8), n + 0.9] for n in range(120))]
        suffix, make = [
            ("md", lambda: "".join(f"## {text[:20]}\n\n{text}\n\n" for text in texts)),
            ("html", lambda: "".join(f"<h2>{text[:20]}</h2><p>{text}" for text in texts)),
            ("txt", lambda: "\n\n".join(texts).encode("utf-16")),
            ("csv", lambda: "\n".join(";".join(map(str, row)) for row in rows)),
            ("pdf", lambda: pdf(*texts)),
            ("docx", lambda: docx("".join(paragraph(t[:20], "Heading2") + paragraph(t) for t in texts))),
            ("pptx", lambda: _deck(texts)),
            ("xlsx", lambda: xlsx(*rows)),
        ][kind]
        return suffix, make()


def _deck(texts: list[str]) -> bytes:
    deck = pptx.Presentation()
    for text in texts:
        slide = deck.slides.add_slide(deck.slide_layouts[1])
        slide.shapes.title.text, slide.placeholders[1].text = text[:20], text
    return saved(deck)


async def _while_indexing(bench: Rig) -> tuple[float, list[float]]:
    """Time the request that loads the pack, and another agent's turns, which are sent every 10 ms meanwhile."""
    await bench.send("plain")
    began, first, latencies = time.perf_counter(), bench.send("librarian"), []
    while not first.done() and time.perf_counter() < began + TIMEOUT_SECONDS:
        sent = time.perf_counter()
        await bench.send("plain")
        latencies.append((time.perf_counter() - sent) * 1000)
        await asyncio.sleep(0.01)
    assert b'"sources"' in first.result(), first.result()
    return time.perf_counter() - began, sorted(latencies)


async def _searches(folder: Path, prose: Prose) -> list[float]:
    library, times = Library(Corpus(folder), None), []
    for query in [Query(prose.words(15), (prose.words(15), prose.words(60))) for _ in range(500)]:
        began = time.perf_counter()
        await library.search(query, 5, ToolContext())
        times.append((time.perf_counter() - began) * 1000)
    return sorted(times)


async def _load(write: Callable[[Path], None], prose: Prose) -> tuple[float, list[float], float, list[float]]:
    """Seconds to the first answer, other turns' times meanwhile, the replica's memory, and searches' times."""
    async with rig() as bench:
        write(folder := (packs := bench.folder / "packs") / "large" / "help")
        (packs / "large" / "librarian.yaml").write_text(AGENT + f"limits: {{timeout: {TIMEOUT_SECONDS}}}")
        shutil.copy(HERE / "pack" / "plain.yaml", packs)
        worker = await bench.start(AW_SERVE_PACKS=str(packs)).ready()
        seconds, others = await _while_indexing(bench)
        return seconds, others, megabytes(worker.pid), await _searches(folder, prose)


async def _mixed_documents(scale: float) -> Figures:
    figures, prose = {}, Prose()
    for count in (max(8, int(each * scale)) for each in (250, 1000, 2000)):
        seconds, others, memory, _ = await _load(partial(prose.write_mixed, count=count), prose)
        figures |= {
            f"{count:,} mixed documents: read, indexed and first answered in (s)": seconds,
            f"... other turns meanwhile, p99 (ms), at {count:,} documents": others[len(others) * 99 // 100],
            f"... the replica's memory (MB), at {count:,} documents": memory,
        }
    return figures


async def knowledge(scale: float) -> Figures:
    figures, prose = await _mixed_documents(scale), Prose()
    for passages in (int(10_000 * scale), int(100_000 * scale)):
        seconds, others, memory, searches = await _load(partial(prose.write, passages=passages), prose)
        figures |= {
            f"{passages:,} passages: read, indexed and first answered in (s)": seconds,
            f"... other turns meanwhile, p50 (ms), at {passages:,}": statistics.median(others),
            f"... other turns meanwhile, p99 (ms), at {passages:,}": others[len(others) * 99 // 100],
            f"... the replica's memory (MB), at {passages:,}": memory,
            f"... a search of 15 words, p50 (ms), at {passages:,}": statistics.median(searches),
            f"... a search of 15 words, p99 (ms), at {passages:,}": searches[len(searches) * 99 // 100],
        }
    return figures
