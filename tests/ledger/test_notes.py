"""Notes and facts, in each ledger."""

import pytest

from aw_ledger.errors import LeaseLost
from tests.ledger.test_ledger import Desk


@pytest.fixture
async def desk(access):
    yield (desk := Desk(access))
    await desk.ledger.aclose()


async def test_notes_are_fenced_bounded_and_forgotten(desk):
    ledger, book, ticket = desk.ledger, desk.ledger.notebook, desk.ticket(1)
    await desk.begin(ticket)
    kept = [await book.remember(ticket, ticket.position, f"é {n}", "one") for n in range(101)]
    assert (kept, await book.remember(ticket, ticket.position, "é 0", "two")) == (
        [True] * 100 + [False],
        True,
    )
    assert [await book.recall(desk.session, key) for key in ("é 0", "é 100")] == ["two", None]
    with pytest.raises(LeaseLost):
        await book.remember(desk.ticket(1), ticket.position, "é 0", "stale")
    await book.change_facts(desk.session, ticket.position, [], "early")

    assert await ledger.erase(desk.ticket(2), b"gone") == "at work"
    await book.remember(ticket, ticket.position, "late", "note")
    await book.change_facts(desk.session, ticket.position, [], "late")
    await desk.commit(ticket)
    assert await ledger.erase(desk.ticket(2), b"gone") == "erased"
    assert [await book.recall(desk.session, key) for key in ("é 0", "late")] == [None, None]
    assert (await book.facts(desk.session)).saved == {}


async def test_the_oldest_fact_is_dropped_and_a_repeated_one_is_the_newest(desk):
    book = desk.ledger.notebook
    for fact in [*map(str, range(500)), "0", "new"]:
        await book.change_facts("user.a", "00001", [], fact)
    facts = [*(await book.facts("user.a")).saved]
    assert (len(facts), facts[:3], facts[-1], (await book.facts("user.b")).saved) == (
        500,
        ["new", "0", "499"],
        "2",
        {},
    )


async def test_a_forget_of_a_user_goes_by_when_it_was_asked(desk):
    book = desk.ledger.notebook
    for position, fact in (("00001", "before"), ("00003", "after")):
        await book.change_facts("user.a", position, [], fact)
    assert [await book.erase_facts("user.a", "00002") for _ in range(2)] == [True, True]
    await book.change_facts("user.a", "00001", [], "slow")
    assert ((await book.facts("user.a")).saved, await book.erase_facts("user.b", "00002")) == (
        {"after": "00003"},
        False,
    )


async def test_a_fact_is_replaced_with_no_other_dropped_for_room(desk):
    book = desk.ledger.notebook
    for fact in map(str, range(500)):
        await book.change_facts("user.a", "00001", [], fact)
    await book.change_facts("user.a", "00002", ["7", "new", "absent"], "new")
    await book.change_facts("user.a", "00003", ["8"], None)
    facts = (await book.facts("user.a")).saved
    assert (len(facts), [facts.get(each) for each in ("0", "7", "8", "new")]) == (
        499,
        ["00001", None, None, "00002"],
    )
