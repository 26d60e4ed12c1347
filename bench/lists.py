"""How long the console takes for a page of a large record: PostgreSQL with a million runs, and SQLite with 100,000."""

import random
import time
from contextlib import aclosing
from datetime import UTC, datetime
from itertools import accumulate
from tempfile import TemporaryDirectory
from types import SimpleNamespace

from sqlalchemy import create_engine

from aw_bridge.protocol.sessions import session_tag
from aw_ledger.limits import DAY
from aw_ledger.unrecorded import OwedRun, Snapshot
from aw_runtime.core import events as e
from aw_runtime.core.codec import encode_event
from aw_runtime.core.keys import user_of
from aw_runtime.core.messages import ToolCall
from aw_runtime.core.spec import AgentSpec
from aw_serve.record import schema
from aw_serve.record.database import Record
from aw_serve.record.rows import label_of
from aw_serve.sessions.updates import update_for
from bench.rig import Figures, Rig, rig
from tests.harness.console import Console
from tests.harness.databases import new_database, postgres_server
from tests.harness.waiting import until as wait_until

TURNS, SESSIONS, BLOCK_DAYS = 8, 1250, 3
"""The product writes one block of 10,000 runs, and SQL copies it for each later period, under other names."""
WORDS = [f"word{rank}" for rank in range(20_000)]
WEIGHTS = [*accumulate(1 / (rank + 1) for rank in range(len(WORDS)))]
FILTERS = {
    "no filter": {},
    "a small tenant": {"tenant": "small"},
    "a user": {"user_id": "u7"},
    "a session": {"session": "s7"},
    "a common agent": {"agent": "support"},
    "a rare agent": {"agent": "rare"},
    "an old version": {"version": "v0"},
    "failed": {"outcome": "failed"},
    "tool_failed": {"outcome": "tool_failed"},
    "a code that no run has": {"outcome": "refused"},
    "a common word": {"q": "word1"},
    "a less common word": {"q": "word300"},
    "a rare word": {"q": "word19000"},
    "a word that no run has": {"q": "zebra"},
    "three words": {"q": "word40 word90 word200"},
    "a tenant, an agent and a word": {"tenant": "small", "agent": "support", "q": "word5"},
    "failed, with a word": {"outcome": "failed", "q": "word50"},
}


def _session(number: int, began: float, rng: random.Random) -> Snapshot:
    """Each turn has a message, a tool call and a reply. One turn in 100 fails, and one tool call in 100."""
    tenant, given = "small" if number % 100 == 99 else "default", {"user_id": f"u{number // 2}"}
    agent = AgentSpec(
        agent_id="rare" if number % 500 == 3 else "support", system_prompt=" ".join(WORDS[:700])
    )
    tag, runs = session_tag(tenant, "default", f"s{number}"), []

    def text(words: int) -> str:
        return " ".join(rng.choices(WORDS, cum_weights=WEIGHTS, k=words))

    for turn in range(TURNS):
        at, run_id, reply = began + BLOCK_DAYS * DAY * number / SESSIONS + turn, f"{tag}-{turn}", text(50)
        about = {
            "tenant": tenant,
            "env": "default",
            "session_id": f"s{number}",
            "version": "v0",
            "first": not turn,
        }
        events = [
            e.Started(
                run_id=run_id,
                text=text(20),
                input=given,
                spec=agent,
                user=user_of(tenant, "default", given),
                **about,
            ),
            e.Admitted(),
            e.Answered(
                text="",
                usage=e.Usage(900, 20),
                calls=(e.CheckedCall(ToolCall("c1", "find", {"q": text(2)})),),
            ),
            e.ToolEnded(call_id="c1", status="error" if rng.random() < 0.01 else "ok", result=text(100)),
        ]
        if rng.random() < 0.01:
            events += e.Stopped(reason="error", message="It failed."), e.Ended(reason="error")
        else:
            events += e.Answered(text=reply, usage=e.Usage(1000, 60)), e.Ended(reason="end_turn", reply=reply)
        for event in events:
            event.at = at
        runs.append(
            OwedRun(
                run_id, b"".join(map(encode_event, events)), "mark", int(at * 1e6), f"{int(at * 1e9):019}"
            )
        )
    return Snapshot(tag, 1, "", True, runs, [], {})


def _copy_block(connection, block: int) -> None:
    size, seconds = TURNS * SESSIONS, block * BLOCK_DAYS * DAY
    changed = {name: f"{name} + {block * size}" for name in ("number", "run", "rowid")}
    changed |= {name: f"{name} + {seconds}" for name in ("started", "first_at", "last_at")}
    changed |= {
        name: f"'{block:03x}' || substr({name}, 4)"
        for name in ("id", "session", "session_key", "user_key", "user_digest")
    }
    changed["label"] = f"CASE label WHEN '{label_of('version', 'v0')}' THEN 'v{block}' ELSE label END"
    first_sessions = f"session IN (SELECT session FROM runs WHERE number <= {size})"
    for table, originals in (
        (schema.runs, f"number <= {size}"),
        (schema.run_labels, f"run <= {size}"),
        (schema.run_words, f"rowid <= {size}"),
        (schema.sessions, first_sessions),
        (schema.turns, first_sessions),
    ):
        names = [column.name for column in table.c]
        values = ", ".join(changed.get(name, name) for name in names)
        connection.exec_driver_sql(
            f"INSERT INTO {table.name} ({', '.join(names)}) SELECT {values} FROM {table.name} WHERE {originals}"
            + " ON CONFLICT DO NOTHING" * (table is not schema.run_words)
        )


async def fill(url: str, blocks: int) -> None:
    began, rng = time.time() - blocks * BLOCK_DAYS * DAY, random.Random(1)
    async with aclosing(Record(url, may_migrate=True)) as record:
        for first in range(0, SESSIONS, 50):
            await record.write([update_for(_session(first + n, began, rng))[0] for n in range(50)])
    with create_engine(url, isolation_level="AUTOCOMMIT").connect() as connection:
        for block in range(1, blocks):
            _copy_block(connection, block)
        if url.startswith("postgresql"):
            connection.exec_driver_sql("SELECT setval('runs_number_seq', max(number)) FROM runs")
            connection.exec_driver_sql("VACUUM ANALYZE")  # As autovacuum would have


async def p95_ms(console: Console, path: str, query: dict[str, str]) -> float:
    """Of 20 pages. Each follows the one before, as long as there is a next."""
    times, cursor = [], {}
    for _ in range(21):
        began = time.perf_counter()
        answer = await console.get(path, **query, **cursor)
        times.append((time.perf_counter() - began) * 1000)
        assert answer.status == 200, answer.text
        cursor = {"cursor": after} if "/v1/" in path and (after := answer.json.get("next")) else {}
    return sorted(times[1:])[18]


async def open_console(bench: Rig, url: str) -> Console:
    console = Console(SimpleNamespace(folder=bench.folder, configure=lambda **_: None))
    env = {"AW_SERVE_CONSOLE_USERS": str(console.users_file), "AW_SERVE_CONSOLE": "127.0.0.1:0"}
    process = bench.start(args=["console"], AW_SERVE_DATABASE_URL=url, **env)
    console.url = f"http://{(await wait_until(lambda: process.logged('console listening')))[0]['console']}"
    return console


async def measure(name: str, url: str, blocks: int) -> Figures:
    day = time.time() - blocks * BLOCK_DAYS * DAY / 2
    since, until = (datetime.fromtimestamp(at, UTC).isoformat() for at in (day - DAY, day))
    filters = FILTERS | {"a day long ago": {"since": since, "until": until}, "since then": {"since": since}}
    filters["until then"] = {"until": until}
    async with rig() as bench, (console := await open_console(bench, url)).http:
        figures = {
            f"{name}, {listed}, {about}: p95 (ms)": await p95_ms(console, f"/v1/{listed}", query)
            for listed in ("runs", "sessions")
            for about, query in filters.items()
        }
        figures[f"{name}, a conversation: p95 (ms)"] = await p95_ms(
            console, "/v1/conversation", {"session": "s7"}
        )
    return figures


async def lists(scale: float) -> Figures:
    figures: Figures = {}
    with postgres_server() as server, TemporaryDirectory() as folder:
        for name, url, blocks in (
            ("PostgreSQL", new_database(server.admin_url), max(1, int(100 * scale))),
            ("SQLite", f"sqlite:///{folder}/record.db", max(1, int(10 * scale))),
        ):
            await fill(url, blocks)
            figures |= await measure(name, url, blocks)
    return figures
