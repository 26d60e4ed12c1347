"""The record's own rules, on both databases."""

import time
from dataclasses import replace

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from aw_ledger.unrecorded import OwedRun, Snapshot
from aw_runtime.core import events as e
from aw_runtime.core.codec import decode_state, decode_turn, encode_event
from aw_runtime.core.fold import fold
from aw_runtime.core.messages import ToolCall
from aw_runtime.core.plan import plan
from aw_runtime.core.spec import AgentSpec
from aw_runtime.core.stops import cancelled
from aw_serve.record import erasing, finding, schema
from aw_serve.record.database import Record
from aw_serve.record.values import Lasting, Memory, Scope, Search, SessionUpdate, Turn
from aw_serve.record.words import MAX_WORDS, words_of
from aw_serve.sessions.updates import update_for
from tests.harness.databases import sql

DAY = 86_400


def position(number):
    return f"{number:019}-1"


def update(
    run_id, asked=5, *, forgotten="", parked=False, text="hi", days_ago=0, session="s", user=None, prompt=""
):
    """A run that has parked for an approval, and unless `parked` was then cancelled."""
    at, call = (
        time.time() - days_ago * DAY,
        e.CheckedCall(ToolCall("c1", "pay", {}), "write", needs_approval=True),
    )
    about = {"tenant": "t", "env": "e", "session_id": session, "text": text, "first": True}
    events = [
        e.Started(run_id=run_id, spec=AgentSpec(system_prompt=prompt), user=user, **about),
        e.Admitted(),
    ]
    events.append(
        e.Answered(text="", usage=e.Usage(), calls=(call,), given=e.Given(messages=({"content": "a quote"},)))
    )
    events.append(plan(fold(events)))
    if not parked:
        events.append(cancelled())
        events.append(plan(fold(events)))
    journal = b"".join(encode_event(replace(event, at=at)) for event in events)
    owed = OwedRun(run_id, journal, "mark", int(at * 1e6), position(asked), f"dispatch of {run_id}")
    return update_for(Snapshot(session, 1, forgotten and position(forgotten), True, [owed], [], {}))[0]


@pytest.fixture
async def record(database_url):
    yield (record := Record(database_url, may_migrate=True))
    await record.aclose()


async def ids(record, **search):
    return sorted(run.id for run in await record.find_runs(Search(**search), 5000, None))


async def test_a_write_never_goes_backwards_and_may_be_repeated(record):
    phases = []
    for parked in (True, True, False, True, False):
        await record.write([update("r", parked=parked)])
        phases.append(decode_state((await record.run("r")).journal).phase)
    assert phases == ["working", "working", "ended", "ended", "ended"]
    assert (await ids(record, words="hi"), len((await record.session("s", 9)).turns)) == (["r"], 1)


@pytest.mark.parametrize("told_by", ["the forget", "a later write"])
async def test_a_late_write_brings_back_nothing_that_was_forgotten(record, told_by):
    notes = [Memory("s", "notes", 1, {"key": "a secret"})]
    await record.write([replace(update("early", 1), memories=notes)])
    if told_by == "the forget":
        assert await record.forget(Scope(frozenset(["s"])), position(3)) == {"s": {"early"}}
    await record.write([update("after", 4, forgotten=3)])
    await record.write([replace(update("late", 2), memories=notes)])
    await record.write([update("at work during the forget", 2, forgotten=3, parked=True)])
    kept = await record.session("s", 9)
    assert (await ids(record), len(kept.turns), kept.notes) == (["after"], 1, {})
    assert sorted(kept.lasting.values()) == ["after", "at work during the forget", "early", "late"]


async def test_facts_from_before_a_users_forget_stay_out_and_older_facts_replace_no_newer(record):
    async def after_writing(at, **facts):
        items = {fact: position(number) for fact, number in facts.items()}
        await record.write([SessionUpdate("s", "", memories=[Memory("user.a", "facts", at, items)])])
        return [*(await record.memory("user.a", "facts")).items]

    assert [await after_writing(2, old=1, new=5), await after_writing(1, stale=1)] == [["old", "new"]] * 2
    assert await record.forget_facts("user.a", position(3)) == 1
    assert await after_writing(3, old=1, newer=6) == ["newer"]


async def test_no_file_of_sqlites_keeps_a_forgotten_word(tmp_path):
    record = Record(f"sqlite:///{tmp_path}/record.db", may_migrate=True)
    await record.write([update("r", text="zebrasecret"), update("other", session="another")])

    def files_that_have_it():
        return [path.name for path in tmp_path.iterdir() if b"zebrasecret" in path.read_bytes()]

    assert files_that_have_it()
    await record.forget(Scope(frozenset(["s"])), position(9))
    assert (files_that_have_it(), await ids(record, words="hi")) == ([], ["other"])


async def test_a_history_brings_only_the_turns_after_those_that_the_record_has(record):
    turns = {name: Turn(name, at, "", name.encode()) for at, name in enumerate(["expired", "kept", "new"])}
    await record.write([SessionUpdate("s", "", turns=[turns["kept"]])])
    await record.write(
        [SessionUpdate("s", "", history=[turn._replace(at=turn.at + 9) for turn in turns.values()])]
    )
    assert (await record.session("s", 9)).turns == [b"kept", b"new"]


async def test_a_dispatch_has_its_latest_run(record):
    for run, at in (("failed", 1), ("retried", 2), ("failed", 1)):
        await record.write([SessionUpdate("s", "", lasting=[Lasting("d", run, at)])])
    assert (await record.session("s", 9)).lasting == {"d": "retried"}


async def test_old_rows_go_in_small_batches_and_a_forgets_mark_stays(record, database_url, monkeypatch):
    monkeypatch.setattr(erasing, "BATCH", 3)
    await record.write([update(f"old{n}", days_ago=31, session=f"s{n}") for n in range(7)])
    await record.write([update("recent", days_ago=29, session="s0")])
    await record.forget(Scope(frozenset(["gone"])), position(3))
    sql(database_url, f"UPDATE sessions SET last_at = {time.time() - 31 * DAY} WHERE session = 'gone'")
    rounds = [(await record.remove_old(30), len(await ids(record))) for _ in range(3)]
    assert rounds == [(True, 5), (True, 2), (False, 1)]
    for table in ("turns", "run_words", "run_labels"):
        assert sql(database_url, f"SELECT count(*) FROM {table}") == [(1,)]
    assert sql(database_url, "SELECT session FROM sessions ORDER BY session") == [("gone",), ("s0",)]


async def test_a_run_with_very_many_or_very_long_words_is_kept(record):
    text = " ".join(["x" * 10**5, *(f"{'𠀀' * 30}{n}"[::-1] for n in range(3 * MAX_WORDS))])
    await record.write([update("r", text=text)])
    assert await ids(record, words="x" * 10**4) == ["r"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Order A-1001, order_id", ["order", "a", "1001", "id"]),
        ("Stra\u00dfe \uff21\uff22 cafe\u0301", ["strasse", "ab", "caf\u00e9"]),
        ("\u5305\u88f9x", ["\u5305", "\u5305\u88f9", "\u88f9", "x"]),
        ('% " NEAR( \0 \ud800', ["near"]),
    ],
    ids=["codes", "case and width", "unspaced", "odd"],
)
def test_words(text, words):
    assert words_of(text) == words


async def test_the_migrations_make_the_tables_that_the_code_uses(record):
    await record.check()
    with record._engine.connect() as connection:
        context = MigrationContext.configure(
            connection, opts={"include_name": lambda name, *_: "run_words" not in (name or "")}
        )
        assert compare_metadata(context, schema.metadata) == []


@pytest.mark.parametrize("late", [False, True], ids=["written before", "written late"])
async def test_a_users_forget_takes_their_turns_and_all_quotes_from_a_shared_session(record, late):
    before = [update("ann 1", 1, user="ann"), update("bob 1", 2, user="bob")]
    for each in () if late else before:
        await record.write([each])
    await record.forget(Scope(user="ann", shared=frozenset("s")), position(3))
    for each in (*before, update("ann 2", 4, user="ann")):
        await record.write([each])
    runs = await record.find_runs(Search(), 9, None)
    assert {run.id: b"a quote" in run.journal for run in runs} == {"bob 1": False, "ann 2": True}
    assert [decode_turn(turn).run_id for turn in (await record.session("s", 9)).turns] == ["bob 1", "ann 2"]


async def test_an_agents_settings_are_stored_once_for_as_long_as_a_run_needs_them(record, database_url):
    prompt = "".join(map(str, range(2000)))
    await record.write([update(f"r{n}", session=f"s{n}", prompt=prompt) for n in range(3)])
    sql(database_url, "UPDATE shared SET used_at = 0")
    await record.write([update("later", prompt=prompt)])
    await record.remove_old(30)
    assert sql(database_url, "SELECT count(*) FROM shared") == [(1,)]
    assert sql(database_url, "SELECT max(length(journal)) FROM runs")[0][0] < 1000
    assert decode_state((await record.run("r0")).journal).spec.system_prompt == prompt


@pytest.mark.parametrize("many", [20_000, 2], ids=["by its index", "by a second look"])
async def test_what_is_older_than_the_newest_rows_is_found(record, monkeypatch, many):
    monkeypatch.setattr(finding, "_MANY_MATCHES", many)
    monkeypatch.setattr(finding, "_NEWEST_RUNS", 3)
    monkeypatch.setattr(finding, "_NEWEST_SESSIONS", 3)
    await record.write(
        [update(f"r{n}", text=f"all {'even' * (n % 2 == 0)}", days_ago=n, session=f"s{n}") for n in range(9)]
    )
    await record.forget(Scope(frozenset(["s0"])), position(9))
    for words, numbers in (("all", [1, 2, 3]), ("even", [2, 4, 6]), ("", [1, 2, 3])):
        assert [run.id for run in await record.find_runs(Search(words=words), 3, None)] == [
            f"r{n}" for n in numbers
        ]
        assert [row.session for row in await record.find_sessions(Search(words=words), 3, None)] == [
            f"s{n}" for n in numbers
        ]
    until = Search(until=time.time() - 7.5 * DAY)
    assert [row.session for row in await record.find_sessions(until, 3, None)] == ["s8"]
