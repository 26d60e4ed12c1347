"""One suite for the ledger in memory, in one Redis and in a cluster of three."""

import asyncio
import time
import uuid
from dataclasses import replace

import pytest
from redis.asyncio import Redis

from aw_ledger.embedded import eviction
from aw_ledger.errors import JournalGap, LeaseLost, LedgerUnavailable
from aw_ledger.ledger import Ledger
from aw_ledger.limits import Lifetimes
from aw_ledger.records import (
    Aside,
    CancelRequested,
    Claim,
    CommitOptions,
    Entries,
    Held,
    ReplyRoute,
    Result,
    Run,
    SetAside,
    Signals,
    Stored,
    StreamView,
    Ticket,
    Wait,
)
from aw_ledger.run_lists import Among, Entry, Place
from aw_ledger.transport.access import RedisAccess
from aw_runtime.core.codec import encode_event
from aw_runtime.core.events import Admitted, Answered, Started, Usage
from aw_runtime.core.spec import AgentSpec
from aw_serve.sessions.journal import RunJournal
from aw_serve.sessions.lease import Lease
from aw_serve.sessions.retry import LedgerRetry
from tests.harness.waiting import until


class Desk:
    """One session of a ledger."""

    def __init__(self, access, lease=60):
        self.session, lifetimes = uuid.uuid4().hex, Lifetimes(lease)
        self.ledger = Ledger(access, lifetimes, self.session)

    def ticket(self, place, dispatch=None, delivery=1):
        return Ticket(
            self.session, dispatch or f"d{place}", f"{place:05}", delivery, uuid.uuid4().hex, f"r{place}"
        )

    async def begin(self, ticket, mode="take", ack_wait=60, behind=0, **more):
        return await self.ledger.begin(ticket, mode, StreamView(ack_wait, behind), **{"turns": 20} | more)

    async def take(self, *args, **kwargs):
        ticket = self.ticket(*args, **kwargs)
        assert isinstance(await self.begin(ticket), Claim)
        return ticket

    def entries(self, ticket, data=b"", offset=0, park="", progress=1):
        return Entries(Run(ticket.run_id, ticket.dispatch, ticket.position, park, progress), offset, data)

    async def flush(self, ticket, *args, **kwargs):
        return await self.ledger.flush(ticket, self.entries(ticket, *args, **kwargs))

    def result(self, ticket, body=b"body", final=True):
        return Result(ticket.dispatch, ticket.position, ticket.delivery, body, final)

    async def commit(self, ticket, body=b"body", final=True, turn=b"", **entries):
        await self.ledger.commit(
            ticket, self.entries(ticket, **entries), self.result(ticket, body, final), turn, CommitOptions()
        )

    async def claims(self, ticket, *args, **kwargs):
        async def claimed():
            return isinstance(begun := await self.begin(ticket, *args, **kwargs), Claim) and begun

        return await until(claimed)

    async def lease_ends(self):
        async def ended():
            return not (await self.ledger.status(self.session)).leased

        await until(ended)


@pytest.fixture
async def desk(access):
    yield (desk := Desk(access))
    await desk.ledger.aclose()


@pytest.fixture
async def brief(access):
    """Its leases run out at once."""
    yield (desk := Desk(access, lease=0.05))
    await desk.ledger.aclose()


async def test_a_result_is_stored_byte_for_byte_and_turns_add_up(desk):
    for place in range(3):
        await desk.commit(await desk.take(place), b"\x00\xff[]%d" % place, turn=b"turn%d" % place)
    assert await desk.begin(desk.ticket(7, "d1")) == Stored(b"\x00\xff[]1", "00001")
    assert (await desk.begin(desk.ticket(8), turns=2)).history == [b"turn1", b"turn2"]


async def test_every_call_is_safe_to_repeat(desk):
    ticket = desk.ticket(1)
    assert await desk.begin(ticket) == await desk.begin(ticket) == Claim(Run("r1", "d1", "00001"), 0, [])
    for data, offset in ((b"ab", 0), (b"ab", 0), (b"abcd", 0), (b"ef", 4), (b"ab", 0)):
        await desk.flush(ticket, data, offset)
    for _ in range(2):
        await desk.commit(ticket, turn=b"turn", data=b"gh", offset=6)
    await desk.take(2)
    await desk.commit(ticket, turn=b"turn", data=b"gh", offset=6)
    assert await desk.ledger.journal(desk.session, "r1") == b"abcdefgh"
    assert await desk.ledger.history(desk.session, 9) == [b"turn"]
    assert (await desk.ledger.status(desk.session)).run.id == "r2"


async def test_waiters_go_in_stream_order(desk):
    first, third, second = await desk.take(1), desk.ticket(3), desk.ticket(2)
    assert [await desk.begin(ticket) for ticket in (third, second)] == [Wait(False, 1)] * 2
    await desk.commit(first)
    assert (await desk.begin(third), await desk.begin(second, "queue")) == (Wait(False, 1), Wait(True, 0))
    assert isinstance(await desk.begin(second), Claim)


async def test_a_hundred_may_wait_and_duplicates_dont_count(desk):
    await desk.take(0)
    begun = await asyncio.gather(*(desk.begin(desk.ticket(place)) for place in range(1, 102)))
    assert [isinstance(one, Wait) for one in begun] == [True] * 100 + [False]
    assert begun[-1] == "full"
    assert isinstance(await desk.begin(desk.ticket(200, "d0")), Wait)
    assert await desk.ledger.leave(ticket := desk.ticket(5), desk.result(ticket, final=False))
    assert isinstance(await desk.begin(desk.ticket(201)), Wait)


async def test_a_result_that_isnt_final_is_only_for_its_message_and_those_waiting(desk):
    original, waiting = await desk.take(1), desk.ticket(2, "d1")
    since = (await desk.begin(waiting)).since
    await desk.commit(original, final=False)
    assert isinstance(await desk.begin(waiting, waiting_since=since), Stored)
    assert isinstance(await desk.begin(desk.ticket(1, delivery=2)), Stored)
    assert isinstance(await desk.begin(desk.ticket(3, "d1")), Claim)


async def test_deliveries_of_one_message(desk):
    second = await desk.take(1, delivery=2)
    assert await desk.begin(desk.ticket(1, delivery=1)) == "stale"
    held = await desk.begin(desk.ticket(1, delivery=3))
    assert isinstance(held, Held)
    assert 0 < held.seconds <= 60
    await desk.commit(second)
    assert await desk.begin(desk.ticket(1, delivery=1)) == "stale"
    assert isinstance(await desk.begin(desk.ticket(1, delivery=3)), Stored)


async def test_a_holder_is_fenced_only_once_another_has_the_lease(brief):
    old = await brief.take(1)
    await brief.lease_ends()
    await brief.flush(old, b"ab")
    await brief.lease_ends()
    claim = await brief.begin(brief.ticket(1, delivery=2))
    assert (claim.run.progress, claim.crashes) == (1, 1)
    ledger = brief.ledger
    for attempt in (
        brief.flush(old, b"cd", 2),
        brief.commit(old),
        ledger.renew(old),
        ledger.release(old, keep_place=False),
    ):
        with pytest.raises(LeaseLost):
            await attempt
    assert await ledger.journal(brief.session, "r1") == b"ab"


async def test_crashes_count_from_the_last_progress_and_a_handover_is_none(brief):
    counts = []
    for delivery, then in enumerate(["crash", "crash", "release", "crash", "progress", "crash"], 1):
        counts.append((await brief.begin(ticket := brief.ticket(1, delivery=delivery))).crashes)
        if then == "release":
            await brief.ledger.release(ticket, keep_place=True)
        elif then == "progress":
            await brief.flush(ticket, b"a")
        await brief.lease_ends()
    assert counts == [0, 1, 2, 2, 3, 1]


async def test_an_orphan_is_waited_for_until_the_grace_is_over_and_the_replica_has_caught_up(brief):
    await brief.flush(await brief.take(5), b"a")
    await brief.lease_ends()
    waiter = brief.ticket(4)
    assert await brief.begin(waiter, ack_wait=60) == Wait(False, 1)
    assert await brief.begin(waiter, ack_wait=0, behind=60) == Wait(False, 1)
    assert (await brief.claims(waiter, ack_wait=0)).run == Run("r5", "d5", "00005", "", 1)


async def test_a_duplicate_carries_on_an_orphan_once_its_holder_has_had_time_to_renew(brief):
    await brief.flush(await brief.take(1), b"a")
    await brief.begin(brief.ticket(2))
    await brief.lease_ends()
    assert await brief.begin(brief.ticket(2), "own_run_only") == "nothing"
    assert (await brief.claims(brief.ticket(3, "d1"), "own_run_only")).run.id == "r1"


async def test_a_lease_that_has_only_just_been_found_lapsed_is_not_given_to_a_duplicate(brief):
    await brief.flush(holder := await brief.take(1), b"a")
    await brief.lease_ends()
    assert await brief.begin(brief.ticket(2, "d1")) == Wait(False, 0)
    assert await brief.ledger.renew(holder) == Signals()


async def test_a_parked_run_holds_no_lease_and_goes_to_the_next_claim(desk):
    await desk.commit(await desk.take(1), data=b"ab", park="p1")
    status = await desk.ledger.status(desk.session)
    assert (status.leased, status.run.park) == (False, "p1")
    assert (await desk.begin(resume := desk.ticket(2))).run == Run("r1", "d1", "00001", "p1", 1)
    await desk.flush(replace(resume, run_id="r1"), b"cd", 2, progress=2)
    assert (await desk.ledger.status(desk.session)).run == Run("r1", "d2", "00002", "", 2)
    assert await desk.ledger.journal(desk.session, "r1") == b"abcd"


async def test_leaving_does_nothing_while_another_copy_is_at_work(desk):
    original, copy = await desk.take(1), desk.ticket(2, "d1")
    assert not await desk.ledger.leave(copy, desk.result(copy, b"timeout", False))
    await desk.commit(original)
    assert not await desk.ledger.leave(copy, desk.result(copy, b"timeout", False))
    assert (await desk.ledger.result(desk.session, "d1")).body == b"body"


async def test_cancel_reaches_only_an_earlier_run_and_remembers_which(desk):
    ledger, running, cancel = desk.ledger, await desk.take(5), desk.ticket(6)
    assert [await ledger.cancel(desk.ticket(4)), await ledger.cancel(cancel, only="another")] == [
        "nothing"
    ] * 2
    assert await ledger.renew(running) == Signals()
    assert await ledger.cancel(cancel) == CancelRequested(
        Run("r5", "d5", "00005", cancel=""), True, False, ""
    )
    assert (
        await ledger.renew(running, saw_cancel=True) == await desk.flush(running, b"a") == Signals(cancel="")
    )
    assert ((await ledger.cancel(cancel)).holder_knows, await ledger.seize(cancel, "r5", patient=False)) == (
        True,
        None,
    )
    await desk.commit(running, park="p1")
    assert (await ledger.seize(cancel, "r5", patient=False)).run.cancel == ""
    assert isinstance(await desk.begin(desk.ticket(8)), Wait)
    await ledger.commit(cancel, desk.entries(running), None, b"", CommitOptions())
    await desk.take(8)
    assert await ledger.cancel(desk.ticket(6, delivery=2)) == "ended"


async def test_a_cancel_outlives_its_holder_but_not_its_run(brief):
    await brief.take(1)
    await brief.lease_ends()
    await brief.ledger.cancel(brief.ticket(2))
    assert (await brief.begin(again := brief.ticket(1, delivery=2))).run.cancel == ""
    await brief.commit(again)
    assert (await brief.begin(brief.ticket(3))).run.cancel is None


async def test_erase_leaves_tombstones_so_that_nothing_runs_twice(desk):
    await desk.commit(first := await desk.take(1), data=b"journal", turn=b"turn")
    second = await desk.take(2)
    assert await desk.ledger.erase(desk.ticket(5), b"gone") == "at work"
    paid = Result("d2", "00002", 1, b"paid", True, effects=True)
    assert (await desk.ledger.commit(second, desk.entries(second), paid, b"", CommitOptions())).erased
    assert [await desk.ledger.erase(desk.ticket(5), b"gone") for _ in range(2)] == ["erased"] * 2
    assert (await desk.ledger.journal(desk.session, "r1"), await desk.ledger.history(desk.session, 9)) == (
        b"",
        [],
    )
    with pytest.raises(LeaseLost):
        await desk.flush(first, b"back from the dead")
    assert await desk.begin(desk.ticket(4, "d1")) == Stored(b"gone", "00001")
    assert await desk.begin(desk.ticket(6, "d2")) == Stored(b"gone", "00002")
    assert isinstance(await desk.begin(desk.ticket(6, "d1")), Claim)


async def test_erase_finds_a_result_that_is_stored_while_it_scans_a_damaged_session(desk, monkeypatch):
    scripts, scan = desk.ledger._scripts, desk.ledger._scripts.scan
    await desk.commit(await desk.take(1))
    running = await desk.take(2)
    await scripts.command("SET", scripts.key(desk.session, "records"), "?")

    async def scan_and_then_commit(*args):
        names = await scan(*args)
        await desk.commit(running, data=b"journal")
        return names

    monkeypatch.setattr(scripts, "scan", scan_and_then_commit)
    assert await desk.ledger.erase(desk.ticket(3), b"gone") == "erased"
    assert [(await desk.begin(desk.ticket(place))).body for place in (1, 2)] == [b"gone"] * 2
    assert await desk.ledger.journal(desk.session, "r2") == b""


async def test_erase_spares_a_run_that_was_requested_after_it(desk):
    await desk.commit(await desk.take(5), data=b"journal", park="p1")
    await desk.ledger.erase(desk.ticket(4), b"gone")
    assert await desk.ledger.journal(desk.session, "r5") == b"journal"
    assert (await desk.ledger.result(desk.session, "d5")).body == b"body"


async def test_a_dispatch_that_leaves_takes_its_empty_run_along_and_keeps_its_first_answer(brief):
    ticket = await brief.take(1)
    await brief.lease_ends()
    assert await brief.ledger.leave(ticket, brief.result(ticket, b"first", False))
    assert ((await brief.ledger.status(brief.session)).run, await brief.ledger.cancel(brief.ticket(2))) == (
        None,
        "nothing",
    )
    assert not await brief.ledger.leave(
        again := brief.ticket(1, delivery=2), brief.result(again, b"second", False)
    )
    assert ((await brief.begin(again)).body, await brief.ledger.result(brief.session, "d1")) == (
        b"first",
        None,
    )


async def test_history_keeps_its_last_thousand_turns(desk):
    for place in range(1003):
        await desk.commit(await desk.take(place), turn=b"%d" % place)
    assert await desk.ledger.history(desk.session, 5000) == [b"%d" % place for place in range(3, 1003)]


async def test_tokens(desk):
    ledger = desk.ledger
    for counter, tokens in [("a", 3), ("b", 1)] * 2:
        await ledger.usage.add_tokens(counter, tokens)
    assert [await ledger.usage.tokens(counter) for counter in "abc"] == [6, 2, 0]


async def test_a_cluster_lists_parks_whichever_node_their_list_is_on(cluster_url):
    park = Entry(round(time.time(), 3), "r", "t", "00000000", "a")
    for prefix in ("aw", *"abcdefg"):
        ledger = Ledger(RedisAccess(cluster_url, cluster=True), Lifetimes(60), prefix)
        await ledger.lists.add("parked", [park])
        assert (await ledger.lists.read("parked", Among(), Place(time.time() + 1, ""), 10)).entries == [park]
        await ledger.aclose()


async def test_every_key_expires_and_a_holder_restores_what_redis_lost(redis_url):
    desk = Desk(RedisAccess(redis_url))
    await desk.commit(await desk.take(1), data=b"a", turn=b"t")
    await desk.flush(running := await desk.take(2), b"ab")
    await desk.ledger.usage.add_tokens("a", 1)
    await desk.ledger.lists.add("parked", [Entry(time.time(), "r", "t", "00000000", "a")])
    async with Redis.from_url(redis_url) as redis:
        keys = await redis.keys(f"{desk.session}:*")
        assert [await redis.ttl(key) > 0 for key in keys] == [True] * 8
        await redis.delete(*keys)
        await redis.script_flush()
    assert await desk.ledger.renew(running) == Signals()
    with pytest.raises(JournalGap):
        await desk.flush(running, b"cd", 2)
    await desk.flush(running, b"abcd")
    assert isinstance(await desk.begin(desk.ticket(3)), Wait)
    await desk.ledger.aclose()


async def test_memory_is_bounded_but_keeps_parked_runs(monkeypatch):
    monkeypatch.setattr(eviction, "MAX_RECORDS", 5)
    desk = Desk(None)
    for place in range(20):
        desk.session = f"s{place}"
        await desk.commit(await desk.take(place), data=b"a", turn=b"t", park="" if place else "p")
    kept = [place for place in range(20) if await desk.ledger.journal(f"s{place}", f"r{place}")]
    assert kept == [0, 15, 16, 17, 18, 19]
    assert await desk.ledger.history("s1", 1) == []


@pytest.mark.parametrize("story", ["forgotten", "set aside until it was due"])
async def test_memory_holds_a_bounded_number_of_keys_whatever_became_of_the_sessions(monkeypatch, story):
    monkeypatch.setattr(eviction, "MAX_RECORDS", 5)
    desk, counts = Desk(None), []
    for number in range(40):
        desk.session = f"s{number}"
        first = await desk.take(1)
        if story != "forgotten":
            await desk.begin(desk.ticket(2), Aside("ack", 0, 0))
            await desk.begin(desk.ticket(3), "queue")
        await desk.commit(first, data=b"a", turn=b"t")
        if story == "forgotten":
            await desk.ledger.erase(desk.ticket(2), b"gone")
        else:
            await desk.commit(await desk.take(2, delivery=2))
            await desk.commit(await desk.take(3))
        counts.append(len(desk.ledger._scripts.link._keyspace.values))
    assert counts[-1] == counts[20]


async def test_an_attachment_is_erased_unless_it_came_after_the_forget(desk):
    ledger = desk.ledger

    async def kept():
        return [await ledger.attachment(desk.session, digest, 1) for digest in ("old", "both", "new", "late")]

    for place, digest in ((1, "old"), (3, "both"), (1, "both"), (3, "new")):
        await ledger.attach(desk.ticket(place), digest, digest.encode())
    assert await kept() == [b"old", b"both", b"new", None]
    assert await ledger.erase(desk.ticket(2), b"gone") == "erased"
    await ledger.attach(desk.ticket(1), "late", b"from a holder that had stalled")
    assert await kept() == [None, b"both", b"new", None]
    assert await ledger.attachment("another session", "new", 1) is None


async def test_a_turn_keeps_its_number_when_older_ones_are_dropped(access):
    desk = Desk(access)
    for number in range(1, 1004):
        await desk.commit(await desk.take(number), turn=b"%d" % number)
    pages = [await desk.ledger.history_page(desk.session, before, 2) for before in (10**12, 5, 4)]
    assert [(first, turns) for first, turns in pages if turns] == [(1002, [b"1002", b"1003"]), (4, [b"4"])]
    await desk.ledger.aclose()


async def test_a_cancel_whose_duplicate_has_been_answered_ends_no_second_turn(desk):
    running, waiting = await desk.take(1), desk.ticket(2)
    await desk.begin(waiting)
    first, second = desk.ticket(3, "cancel"), desk.ticket(4, "cancel")
    assert [await desk.ledger.first_copy(copy) for copy in (first, second)] == [first.position] * 2
    assert isinstance(await desk.ledger.cancel(first), CancelRequested)
    await desk.commit(running)
    assert await desk.ledger.leave(second, desk.result(second))
    assert (await desk.ledger.cancel(first), await desk.ledger.first_copy(first)) == ("ended", None)
    assert (await desk.claims(waiting)).run.cancel is None


@pytest.mark.parametrize("stop", ["forget", "cancel"])
async def test_a_holder_whose_lease_redis_has_lost_is_stopped_by_a_later_forget_or_cancel(redis_url, stop):
    desk = Desk(RedisAccess(redis_url))
    running = await desk.take(1)
    async with Redis.from_url(redis_url) as redis:
        await redis.delete(*await redis.keys(f"{desk.session}:*"))
    if stop == "forget":
        await desk.ledger.erase(desk.ticket(3), b"gone")
    else:
        assert await desk.ledger.cancel(desk.ticket(3), unqueued=desk.ticket(2, "d1")) == "ended"
    with pytest.raises(LeaseLost):
        await desk.flush(running, b"an intent")
    await desk.ledger.aclose()


@pytest.mark.parametrize("how", ["forgotten", "refused"])
async def test_a_holder_that_stalled_before_its_first_flush_is_stopped_once_its_redelivery_has_left(
    access, how
):
    desk = Desk(access, lease=0.5)
    stalled, again = await desk.take(1), desk.ticket(1, delivery=2)
    if how == "forgotten":
        await desk.ledger.erase(desk.ticket(2), b"gone")
    await desk.lease_ends()
    if how == "forgotten":
        assert await desk.begin(again) == "forgotten"
    else:
        assert await desk.ledger.leave(again, desk.result(again, final=False))
    with pytest.raises(LeaseLost):
        await desk.flush(stalled, b"an intent")
    await desk.ledger.aclose()


async def test_a_claim_on_a_run_that_a_failover_then_dropped_is_a_lost_lease_and_no_damage(redis_url):
    desk = Desk(RedisAccess(redis_url), lease=0.05)
    await desk.flush(await desk.take(1), b"its start")
    lease = Lease(again := desk.ticket(1, delivery=2), await desk.claims(again))
    async with Redis.from_url(redis_url) as redis:
        await redis.delete(*await redis.keys(f"{desk.session}:*"))
    with pytest.raises(LeaseLost):
        await RunJournal(desk.ledger, LedgerRetry(wait=True), lease).load()
    await desk.ledger.aclose()


async def test_a_holder_that_stalls_before_it_reads_the_journal_doesnt_take_a_later_one_for_its_own(brief):
    start = Started(run_id="r1", tenant="t", env="e", session_id="s", text="", first=True, spec=AgentSpec())
    begun = encode_event(start) + encode_event(Admitted())
    await brief.flush(await brief.take(1), begun)
    stalled = Lease(ticket := brief.ticket(1, delivery=2), await brief.claims(ticket))
    await brief.claims(later := brief.ticket(1, delivery=3))
    await brief.flush(later, encode_event(Answered(text="Hello.", usage=Usage())), len(begun), progress=2)
    with pytest.raises(LeaseLost):
        await RunJournal(brief.ledger, LedgerRetry(wait=True), stalled).load()


async def test_a_copy_that_has_had_a_passing_result_gets_it_again_when_it_is_redelivered(desk):
    first, waiting = await desk.take(1), desk.ticket(2, "d1")
    since = (await desk.begin(waiting)).since
    await desk.commit(first, final=False)
    assert isinstance(await desk.begin(waiting, waiting_since=since), Stored)
    copies = (desk.ticket(2, "d1", delivery=2), desk.ticket(3, "d1"))
    assert [type(await desk.begin(copy)) for copy in copies] == [Stored, Claim]


async def test_only_the_holder_of_the_lease_tells_a_requester_what_it_read(desk):
    asker, ledger = await desk.take(1), desk.ledger
    held = CommitOptions(hold="held", route=ReplyRoute("inbox", b"inbox"))
    await ledger.commit(asker, desk.entries(asker, b"x", park="p1"), desk.result(asker), b"", held)
    timer = await desk.take(2)
    await ledger.release(timer, keep_place=False)
    resume = await desk.take(3)
    with pytest.raises(LeaseLost):
        await ledger.notices.owe_response(desk.session, asker.run_id, b"stale", token=timer.token)
    assert await ledger.notices.claim(desk.session, "me") == []
    await ledger.notices.owe_response(desk.session, asker.run_id, b"fresh", token=resume.token)
    assert [notice.outcome for notice in await ledger.notices.claim(desk.session, "me")] == [b"fresh"]


async def test_an_attachment_is_kept_only_once_redis_has_replicated_it(redis_url):
    desk = Desk(RedisAccess(redis_url, min_replicas=1))
    with pytest.raises(LedgerUnavailable, match="short of replicas"):
        await desk.ledger.attach(desk.ticket(1), "digest", b"A file.")
    await desk.ledger.aclose()


async def test_a_redelivery_is_set_aside_only_once_redis_has_replicated_that(redis_url):
    desk, aside = Desk(RedisAccess(redis_url, min_replicas=1)), Aside("ack", 60, 600)
    assert isinstance(await desk.begin(desk.ticket(1), aside), SetAside)
    with pytest.raises(LedgerUnavailable, match="short of replicas"):
        await desk.begin(desk.ticket(2, delivery=2), aside)
    await desk.ledger.aclose()
