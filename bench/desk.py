"""A busy support desk: how long its pages take with 10,000 runs waiting, and how soon a notification leaves."""

import asyncio
import json
import time
from statistics import median

from bench.lists import fill, open_console, p95_ms
from bench.rig import TIMEOUT_SECONDS, Figures, rig
from tests.harness.databases import new_database, postgres_server, sql
from tests.harness.support import Receiver
from tests.harness.waiting import until

PAGES = (
    "/inbox",
    "/inbox?mine=1",
    "/inbox?agent=none",
    "/inbox?q=u7",
    "/inbox?q=Tuesday",
    "/conversations",
    "/conversations?q=word300",
    "/conversations?q=u7",
    "/conversations/waiting",
    "/conversation?session=s7",
    "/customer?user_id=u7",
    "/runs",
    "/runs?outcome=failed&hours=720",
    "/runs?state=parked",
    "/runs?q=word1",
    "/overview",
    "/overview?days=90",
    "/dead-letters",
)


async def desk(scale: float) -> Figures:
    parks, blocks = int(10_000 * scale), max(1, int(100 * scale))
    with postgres_server() as server:
        await fill(url := new_database(server.admin_url), blocks)
        async with rig() as bench:
            await bench.start(AW_SERVE_DATABASE_URL=url, GREENTIC_AW_WARM_PACKS="default").ready()
            for first in range(0, parks, 200):
                answers = [bench.send("approval") for _ in range(min(200, parks - first))]
                await asyncio.wait_for(asyncio.gather(*answers), TIMEOUT_SECONDS)
            recorded = "SELECT count(*) FROM runs WHERE tenant = 'acme'"
            await until(lambda: sql(url, recorded) == [(parks,)], TIMEOUT_SECONDS)
            async with (console := await open_console(bench, url)).http:
                return {f"{path}: p95 (ms)": await p95_ms(console, path, {}) for path in PAGES}


async def notifications(scale: float) -> Figures:
    """From a request's sending until the receiver has heard of its park."""
    times = []
    async with rig() as bench, Receiver() as receiver:
        (path := bench.folder / "notify.yaml").write_text(json.dumps([{"url": f"{receiver.url}/plain"}]))
        await bench.start(AW_SERVE_NOTIFY=str(path), GREENTIC_AW_WARM_PACKS="default").ready()
        for count in range(1, int(200 * scale) + 2):
            began = time.perf_counter()
            await bench.send("approval")
            while len(receiver.taken) < count:
                await asyncio.sleep(0.001)
            times.append((time.perf_counter() - began) * 1000)
    return {"A park's notification: p50 (ms)": median(times), "... the slowest (ms)": max(times)}
