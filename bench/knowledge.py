"""A large folder of documents: how long it takes to index and to search, and how other turns fare meanwhile."""

import asyncio
import itertools
import random
import shutil
import statistics
import time
from pathlib import Path

from aw_runtime import ToolContext
from aw_runtime.retrieval.library import Corpus, Library
from bench.rig import HERE, PATIENCE, Rig, megabytes, rig

Figures = dict[str, float]
COMMON = [
    "the",
    "of",
    "and",
    "to",
    "a",
    "in",
    "is",
    "for",
    "that",
    "with",
    "on",
    "it",
    "as",
    "be",
    "by",
    "or",
]
ENDINGS = ["", "", "", "s", "ed", "ing", "ly", "ation"]
AGENT = "llm: {provider: mock, script: [ok]}\nknowledge: {path: help}\n"


class Prose:
    """Made-up words, 50,000 of them, as often as Zipf's law has it."""

    def __init__(self) -> None:
        self._random = random.Random(0)
        syllables = ["".join(pair) for pair in itertools.product("bcdfghklmnprstvw", "aeiou")]
        made = (self._random.choices(syllables, k=self._random.randint(2, 4)) for _ in range(50_000))
        self._words = COMMON + ["".join(parts) + self._random.choice(ENDINGS) for parts in made]
        self._weights = [*itertools.accumulate(1 / rank for rank in range(1, len(self._words) + 1))]

    def words(self, count: int) -> str:
        return " ".join(self._random.choices(self._words, cum_weights=self._weights, k=count))

    def write(self, folder: Path, passages: int) -> None:
        """Ten to a file, of 1,400 characters each."""
        folder.mkdir(parents=True)
        for number in range(passages // 10):
            sections = (f"## {self.words(4)}\n\n{self.words(260)[:1400]}\n\n" for _ in range(10))
            (folder / f"{number}.md").write_text("".join(sections))


async def _while_indexing(bench: Rig) -> tuple[float, list[float]]:
    """The first request loads the pack. Another agent's turns are sent meanwhile, one each 10 ms."""
    await bench.send("plain")
    began, first, latencies = time.perf_counter(), bench.send("librarian"), []
    while not first.done() and time.perf_counter() < began + PATIENCE:
        sent = time.perf_counter()
        await bench.send("plain")
        latencies.append((time.perf_counter() - sent) * 1000)
        await asyncio.sleep(0.01)
    assert b'"sources"' in first.result(), first.result()
    return time.perf_counter() - began, sorted(latencies)


async def _searches(folder: Path, prose: Prose) -> list[float]:
    library, times = Library(Corpus(folder), None), []
    for query in [prose.words(15) for _ in range(500)]:
        began = time.perf_counter()
        await library.search(query, 5, ToolContext())
        times.append((time.perf_counter() - began) * 1000)
    return sorted(times)


async def knowledge(scale: float) -> Figures:
    figures, prose = {}, Prose()
    for passages in (int(10_000 * scale), int(100_000 * scale)):
        async with rig() as bench:
            prose.write(folder := (packs := bench.folder / "packs") / "large" / "help", passages)
            (packs / "large" / "librarian.yaml").write_text(AGENT + f"limits: {{timeout: {PATIENCE}}}")
            shutil.copy(HERE / "pack" / "plain.yaml", packs)
            worker = await bench.start(AW_SERVE_PACKS=str(packs)).ready()
            seconds, others = await _while_indexing(bench)
            memory, searches = megabytes(worker.pid), await _searches(folder, prose)
        figures |= {
            f"{passages:,} passages: read, indexed and first answered in (s)": seconds,
            f"... other turns meanwhile, p50 (ms), at {passages:,}": statistics.median(others),
            f"... other turns meanwhile, p99 (ms), at {passages:,}": others[len(others) * 99 // 100],
            f"... the replica's memory (MB), at {passages:,}": memory,
            f"... a search of 15 words, p50 (ms), at {passages:,}": statistics.median(searches),
            f"... a search of 15 words, p99 (ms), at {passages:,}": searches[len(searches) * 99 // 100],
        }
    return figures
