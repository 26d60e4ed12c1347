"""The lists of runs in Redis. Each is a sorted set of labels, whose scores say when they may be dropped.

A label is `RUN TENANT SESSION/AGENT/`, and in `parked` it goes on with `p` or `w` and the park's time, so that
each park has its own. An earlier release's ends after SESSION, and that release can read only three words.
"""

import time
from collections.abc import Sequence
from functools import lru_cache
from urllib.parse import quote, unquote

from pydantic_core import to_json

from aw_ledger.records import Lifetimes
from aw_ledger.run_lists import MAX_LISTED, Among, Entry, ListName, Place, Stretch
from aw_ledger.scripts import Scripts

_LONGEST_PARK_SECONDS = 400 * 86_400
_AT_ONCE = 2000
_LOOKED_AT = 5000
_LABEL_BYTES = 100


@lru_cache(1024)
def _quoted(agent: str) -> str:
    return quote(agent, safe="", errors="replace")


def _label(name: ListName, entry: Entry) -> str:
    label = f"{entry.run_id} {entry.tenant} {entry.session}"
    if not entry.agent:
        return label
    park = f"{'p' if entry.for_person else 'w'}{entry.at:.3f}" if name == "parked" else ""
    return f"{label}/{_quoted(entry.agent)}/{park}"


def _entry(label: bytes, score: bytes) -> Entry:
    run_id, tenant, rest = label.decode().split(" ")
    session, agent, park, *_ = f"{rest}//".split("/")
    return Entry(float(park[1:] or score), run_id, tenant, session, unquote(agent), park[:1] != "w")


class RedisRunLists:
    def __init__(self, scripts: Scripts, prefix: str, lifetimes: Lifetimes) -> None:
        self._scripts, self._prefix, self._lifetimes = scripts, prefix, lifetimes

    async def add(self, name: ListName, entries: Sequence[Entry], until: float = 0) -> None:
        now, parks = time.time(), name == "parked"
        life = self._lifetimes.sessions if parks else self._lifetimes.results
        limits = (now - life, 0 if parks else MAX_LISTED, int((life + parks * _LONGEST_PARK_SECONDS) * 1000))
        for first in range(0, len(entries), _AT_ONCE):
            scored: list[float | str] = []
            for entry in entries[first : first + _AT_ONCE]:
                # A run that was resumed long after its start is listed as a new one, to last as its journal does.
                at = max(entry.at, until - life) if parks or entry.at > now - life / 10 else now
                scored += (at, _label(name, entry))
            traffic = self._scripts.traffic(len(scored) * _LABEL_BYTES // 2, replicate=parks)
            await self._scripts.run(
                "list_add", [f"{self._prefix}:{name}"], *limits, to_json(scored), traffic=traffic
            )

    async def remove(self, name: ListName, entries: Sequence[Entry]) -> None:
        await self._scripts.command("ZREM", f"{self._prefix}:{name}", *(_label(name, e) for e in entries))

    async def read(self, name: ListName, among: Among, after: Place, count: int) -> Stretch:
        wanted = [among.session and f" {among.session}", among.agent and f"/{_quoted(among.agent)}/"]
        wanted += [f" {tenant} " for tenant in among.tenants]
        found, end, end_label, last = await self._scripts.run(
            "list_read",
            [f"{self._prefix}:{name}"],
            *(after.at, after.run_id, count, _LOOKED_AT),
            *wanted,
            traffic="large",
            reply_bytes=min(count, _LOOKED_AT) * _LABEL_BYTES,
        )
        place = Place(float(end), end_label.decode().partition(" ")[0]) if end_label else after
        return Stretch([*map(_entry, found[::2], found[1::2])], place, bool(last))
