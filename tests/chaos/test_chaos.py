"""Short storms, and for each check a sabotage that it must notice."""

import pytest

from tests.chaos.checker import check, records_of
from tests.chaos.seen import Request, Seen, Session
from tests.chaos.stories import STORIES, forget
from tests.chaos.storm import Plan, Storm


async def broken(folder, **plan):
    figures, failed = await Storm(folder, Plan(**plan), print).run()
    assert figures["dispatches"] >= plan["dispatches"] or any(failed.values())
    if (account := folder / "broken.txt").exists():
        print(account.read_text())
    return {name for name, found in failed.items() if found}


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "plan",
    [{}, pytest.param({"slots": 4, "steady_nats": True}, marks=pytest.mark.long), {"replicated": True}],
    ids=["single servers", "a backlog", "replicated servers"],
)
async def test_a_short_storm_breaks_no_promise(tmp_path, plan):
    assert await broken(tmp_path, dispatches=400, faults=10, rate=10, patience=120, **plan) == set()


@pytest.mark.long
@pytest.mark.timeout(300)
async def test_a_short_storm_with_a_database_breaks_no_promise(tmp_path):
    assert await broken(tmp_path, dispatches=400, faults=16, rate=10, patience=120, database=True) == set()


@pytest.mark.long
@pytest.mark.parametrize(("sabotage", "fault"), [("fencing", "stall"), ("intent", "kill")])
async def test_the_checker_notices_a_write_that_a_fault_repeats(tmp_path, sabotage, fault):
    plan = {"stories": ["queue"], "kinds": [fault], "sabotage": sabotage, "replicas": 2, "patience": 10}
    assert "writes run twice" in await broken(tmp_path, dispatches=200, faults=3, rate=25, **plan)


@pytest.mark.long
@pytest.mark.parametrize(
    ("sabotage", "story", "noticed"),
    [
        ("tenants", "queue", "answers with another sessions text"),
        ("owed", "webhook", "waiting requesters left unanswered"),
        ("holding", "sleep", "waiting requesters told another outcome"),
        ("cancel", "cancel", "writes after a true cancel"),
        ("approval", "approval", "writes without their approval"),
        ("edit", "approval", "writes without their approval"),
        ("timers", "sleep", "timers that did not fire or fired early"),
        ("queue", "queue", "sessions stuck at the end"),
    ],
)
async def test_the_checker_notices_a_missing_safeguard(tmp_path, sabotage, story, noticed):
    plan = {"stories": [story], "sabotage": sabotage, "replicas": 1, "patience": 2}
    assert noticed in await broken(tmp_path, dispatches=40, faults=0, rate=50, **plan)


@pytest.mark.long
async def test_the_checker_notices_a_history_that_outlasts_a_forget(tmp_path, monkeypatch):
    async def forget_after_a_turn(talk):
        """The story's own turns race with its forget, so they may leave no history."""
        await talk.ask("greeter")
        await forget(talk)

    monkeypatch.setitem(STORIES, "forget", forget_after_a_turn)
    plan = {"stories": ["forget"], "sabotage": "forget", "replicas": 1, "patience": 2}
    assert "forgotten text that remained" in await broken(tmp_path, dispatches=40, faults=0, rate=50, **plan)


def ok(reply, run="r"):
    return {"ok": True, "output": {"reply": reply, "run_id": run, "trail": []}}


@pytest.mark.parametrize(
    ("answers", "writes", "noticed"),
    [
        ({"a": [ok("")], "b": [ok("secret-a")]}, "a1 a2 b1 b2", None),
        ({"a": [ok("")], "b": []}, "a1 a2", "lost"),
        ({"a": [ok("")]}, "a1", "lost"),
        (
            {"a": [{"ok": False, "error": {"code": "overloaded", "retryable": True}}]},
            "",
            "unexpected answers",
        ),
        ({"a": [ok("")]}, "a1 a2 a2", "writes run twice"),
        ({"a": [ok(""), ok("other")]}, "a1 a2", "dispatches with different answers"),
        ({"a": [ok("")], "b": [ok("secret-a")]}, "a1 b1 a2 b2", "sessions with overlapping turns"),
        ({"a": [ok("")], "b": [ok("")]}, "a1 a2 b1 b2", "sessions with overlapping turns"),
    ],
)
def test_the_checker_notices_each_broken_promise_of_a_plain_turn(answers, writes, noticed):
    session = Session("t", "s")
    seen = Seen(
        {
            name: Request(name, session, "teller", copies=1, answers=bodies)
            for name, bodies in answers.items()
        },
        [
            {"dispatch": name, "write": f"pay{step}", "run": name, "at": 1, "agent": "teller"}
            for name, step in writes.split()
        ],
        codes={session: {"ok"}},
    )
    assert [name for name, found in check(records_of(seen)).items() if found] == (
        [noticed] if noticed else []
    )
