"""One suite for the backlog, usage and timers, in memory and in Redis, with a clock that the tests turn."""

import uuid
from collections import Counter

import pytest
from redis.asyncio import Redis

from aw_ledger.backlog import Ask, Holding, Offer, Table, Terms
from aw_ledger.ledger import Ledger
from aw_ledger.limits import Lifetimes
from aw_ledger.records import Hint, Rank
from aw_ledger.timers import Alarm, TimerChanges, Wanted
from aw_ledger.transport.access import RedisAccess
from aw_ledger.usage import Account, Amounts
from tests.ledger.clock import Clock

LEASE = 10
IN_REDIS = pytest.mark.parametrize("desk", ["redis"], indirect=True)


class Desk:
    def __init__(self, redis, access, clock):
        self.redis, self.name, self.clock, self.count, self.table = redis, uuid.uuid4().hex, clock, 0, Table()
        self.ledger = Ledger(access, Lifetimes(LEASE), self.name)

    async def tick(self, seconds):
        await self.clock.tick(seconds, self.ledger)

    def terms(self, **named):
        self.table = Table(uuid.uuid4().hex, Terms(), named)

    def hints(self, tenant, count=1, rank=Rank.ORDINARY, seconds=500):
        self.count += count
        numbers, due = range(self.count - count, self.count), self.clock.now // 1000 + seconds * 1000
        return [(tenant, Hint(f"s{n}", f"{n:06}", f"ack.{n}", due, rank)) for n in numbers]

    async def exchange(self, replica="one", **offer):
        return await self.ledger.backlog.exchange(Offer(replica, self.table, **offer))

    async def recall(self, wanted, **offer):
        recalled = (await self.exchange(wanted=wanted, **{"slots": wanted} | offer)).recalled
        await self.exchange(
            offer.get("replica", "one"), received=recalled, holdings=offer.get("holdings", {})
        )
        return recalled

    async def one_by_one(self, count):
        return Counter([(await self.recall(1))[0][0] for _ in range(count)])


@pytest.fixture(params=["memory", "redis"])
async def desk(request, redis_url, monkeypatch):
    async with Redis.from_url(redis_url) as redis:
        desk = Desk(redis, RedisAccess(redis_url) if request.param == "redis" else None, Clock(monkeypatch))
        await desk.tick(0)
        yield desk
        await desk.ledger.aclose()


async def test_a_tenants_requests_come_by_rank_then_in_stream_order(desk):
    ordinary, blocked = desk.hints("a", 3), desk.hints("a", 1, Rank.BLOCKED)
    hurried, exempt = desk.hints("a", 1, Rank.HURRIED), desk.hints("a", 1, Rank.EXEMPT)
    answer = await desk.exchange(hints=[*reversed(ordinary), *blocked, *hurried, *exempt])
    assert (answer.depths, answer.contenders, answer.backlog_began) == ({"a": 6}, 1, True)
    assert await desk.recall(10) == [*exempt, *hurried, *ordinary]
    assert await desk.ledger.backlog.queued() == {"a": (1, False)}
    assert (await desk.exchange()).contenders == 0


@pytest.mark.parametrize("weights", [(3, 1), (300, 100), (0.3, 0.1)])
async def test_one_slot_and_many_are_shared_by_weight(desk, weights):
    desk.terms(a=Terms(weights[0]), b=Terms(weights[1]))
    await desk.exchange(hints=desk.hints("a", 200) + desk.hints("b", 200))
    assert await desk.one_by_one(40) == {"a": 30, "b": 10}
    assert Counter(tenant for tenant, _ in await desk.recall(32)) == {"a": 24, "b": 8}


async def test_without_fairness_all_tenants_are_in_one_line(desk):
    desk.terms(a=Terms(100), c=Terms(max_concurrency=0))
    hints = [hint for tenant in "bbcabbaa" for hint in desk.hints(tenant)]
    await desk.exchange(hints=hints[::-1], fair=False)
    recalled = [*await desk.recall(1, fair=False), *await desk.recall(9, fair=False)]
    assert recalled == [(tenant, hint) for tenant, hint in hints if tenant != "c"]


async def test_long_turns_dont_gather_every_slot_and_a_tenant_alone_gets_them_all(desk):
    await desk.exchange(hints=desk.hints("slow", 100) + desk.hints("quick", 20))
    taken = [(await desk.recall(1, slots=8, slots_in_use={"slow": 4, "quick": 3}))[0][0] for _ in range(25)]
    assert taken == ["quick"] * 20 + ["slow"] * 5


async def test_a_newcomer_goes_next_and_has_no_credit_for_having_been_idle(desk):
    await desk.exchange(hints=desk.hints("a", 200))
    await desk.one_by_one(50)
    await desk.exchange(hints=desk.hints("b", 50))
    assert await desk.one_by_one(2) == {"a": 1, "b": 1}
    assert await desk.one_by_one(20) == {"a": 10, "b": 10}


@pytest.mark.parametrize("rival", ["the same", "a new one each time"])
async def test_a_tenant_that_keeps_coming_back_starves_nobody(desk, rival):
    await desk.exchange(hints=desk.hints("a", 100))
    taken = Counter()
    for number in range(40):
        await desk.exchange(hints=desk.hints("b" if rival == "the same" else f"b{number}"))
        taken += await desk.one_by_one(1)
    assert taken["a"] >= (19 if rival == "the same" else 5)


async def test_a_hint_that_is_due_or_out_of_date_is_not_given(desk):
    (old,), kept = desk.hints("a", seconds=5), desk.hints("a", seconds=20)
    again = ("a", Hint(old[1].session, old[1].position, "new", old[1].due + 10_000, Rank.ORDINARY))
    await desk.exchange(hints=[old, *desk.hints("a", seconds=1), *kept, again])
    await desk.tick(0.95)
    assert await desk.recall(10) == [again, *kept]
    await desk.tick(0.05)
    assert await desk.ledger.backlog.queued() == {}


async def test_a_hint_that_was_given_and_never_received_is_given_again(desk):
    hints = desk.hints("a", 2)
    assert (await desk.exchange(hints=hints, wanted=2)).recalled == hints
    await desk.exchange(received=hints[:1])
    assert await desk.recall(2) == []
    await desk.tick(LEASE)
    assert await desk.recall(2) == hints[1:]


async def test_a_rate_counts_new_turns_over_any_minute(desk):
    desk.terms(a=Terms(requests_per_minute=3))
    assert (await desk.exchange(asks=[Ask("a", "start", 1)])).granted == [1]
    await desk.tick(20)
    await desk.exchange(hints=desk.hints("a", 10))
    assert len(await desk.recall(10)) == 2
    answer = await desk.exchange(asks=[Ask("a", "start", 1), Ask("a", "continue", 5)])
    assert (answer.granted, answer.contenders, answer.retry_seconds) == ([0, 5], 0, 40)
    resume = desk.hints("a", 1, Rank.EXEMPT)
    assert await desk.recall(10, hints=resume) == resume
    for seconds, count in ((39.9, 0), (0.1, 1), (20, 2)):
        await desk.tick(seconds)
        assert len(await desk.recall(10)) == count


@pytest.mark.parametrize("news", [{}, {"ended": ["a"]}], ids=["its time to look again", "a turn's end"])
async def test_a_tenant_that_is_still_at_its_limit_stays_listed_so(desk, news):
    desk.terms(a=Terms(max_concurrency=0))
    await desk.exchange(hints=desk.hints("a"))
    await desk.tick(0 if news else 1)
    answer, queued = await desk.exchange(**news), await desk.ledger.backlog.queued()
    assert (queued["a"].at_limit, answer.contenders, answer.backlog_began) == (True, 0, False)


async def test_starts_are_not_kept_past_their_minute_under_a_rate_that_is_never_reached(desk):
    desk.terms(a=Terms(requests_per_minute=10**9))
    for _ in range(100):
        await desk.exchange(asks=[Ask("a", "start", 1)])
        await desk.tick(10)
    assert await desk.ledger._scripts.command("LLEN", f"{desk.name}:{{backlog.}}:starts:a") in (6, 7)


@pytest.mark.parametrize("limit", ["max_concurrency", "requests_per_minute"])
async def test_a_limit_of_nought_holds_only_its_tenant_until_it_is_raised(desk, limit):
    desk.terms(a=Terms(**{limit: 0}))
    assert not (await desk.exchange(hints=desk.hints("a", 5))).backlog_began
    assert [tenant for tenant, _ in await desk.recall(10, hints=desk.hints("b"))] == ["b"]
    desk.terms(a=Terms(**{limit: 2}))
    assert len(await desk.recall(10)) == 2


async def test_concurrency_and_the_queue_count_what_the_replica_holds(desk):
    desk.terms(a=Terms(max_concurrency=3, max_queued=6))
    holdings = {"a": Holding(running=1, waiting=1)}
    assert len(await desk.recall(10, hints=desk.hints("a", 5), holdings=holdings)) == 2
    holdings = {"a": Holding(running=3, waiting=1)}
    asks = [Ask("a", "continue", 1), Ask("a", "wait", 5)]
    assert (await desk.exchange(holdings=holdings, asks=asks)).granted == [0, 2]
    assert len(await desk.recall(10, holdings={"a": Holding(2)}, ended=["a"])) == 1


async def test_another_replicas_share_counts_until_a_lease_after_it_fell_silent(desk):
    desk.terms(a=Terms(max_concurrency=3))
    assert (await desk.exchange("two", asks=[Ask("a", "start", 2)])).granted == [2]
    await desk.tick(LEASE - 1)
    assert (await desk.exchange(asks=[Ask("a", "start", 5)])).granted == [1]
    await desk.tick(1)
    assert (await desk.exchange(asks=[Ask("a", "start", 5)])).granted == [3]


async def test_a_replica_gives_way_to_one_whose_request_has_waited_longer(desk):
    desk.terms(a=Terms(max_concurrency=1))
    await desk.exchange("two", holdings={"a": Holding(asking_since=100)})
    for since, granted in ((105, [0]), (101, [1])):
        offer = {"holdings": {"a": Holding(asking_since=since)}, "asks": [Ask("a", "start", 1)]}
        assert (await desk.exchange(**offer)).granted == granted


@IN_REDIS
async def test_an_idle_exchange_stores_nothing_and_every_key_expires(desk):
    await desk.exchange(wanted=5)
    assert await desk.redis.keys(f"{desk.name}:*") == []
    desk.terms(a=Terms(max_concurrency=2, requests_per_minute=9))
    await desk.exchange(hints=desk.hints("a", 5) + desk.hints("b", 1) + desk.hints("c", 9), wanted=7, slots=7)
    await desk.ledger.usage.add("one", 1, {Account(1, "a", "b", "c"): Amounts(1, 1, 1, 1)})
    keys = await desk.redis.keys(f"{desk.name}:*")
    assert len(keys) > 12
    assert [key for key in keys if await desk.redis.pttl(key) < 0] == []


async def test_a_batch_of_usage_counts_once(desk):
    usage, odd = desk.ledger.usage, Account(7, "a", 'an "odd" agent', "ü/model x")
    batch = {odd: Amounts(1, 10**12, 3, 1.5e-7), Account(7, "b", "x", "y"): Amounts(2)}
    for writer, number in (("one", 1), ("one", 1), ("one", 5), ("one", 4), ("two", 1)):
        await usage.add(writer, number, batch)
    assert (await usage.read(7))[odd] == Amounts(3, 3 * 10**12, 9, pytest.approx(4.5e-7))
    assert [await usage.cost(tenant, day) for tenant, day in (("a", 7), ("b", 7), ("a", 8))] == [
        pytest.approx(4.5e-7),
        0,
        0,
    ]


async def test_timers_are_given_out_once_when_due_and_again_if_their_holder_falls_silent(desk):
    async def take(most=9, lane="turn", **changes):
        return (await desk.ledger.timers.exchange(TimerChanges(wanted=[Wanted(lane, most, 100)], **changes)))[
            0
        ]

    early, late, later, dropped = (
        Alarm("turn", name, due) for name, due in zip("abcd", (5, 100, 101, 7), strict=True)
    )
    assert await take(1, arm=[later, late, early, dropped, Alarm("chore", "e", 1)]) == ["a"]
    assert [await take(disarm=[dropped]), await take(), await take(lane="chore")] == [["b"], [], ["e"]]
    await desk.tick(LEASE - 1)
    assert await take(held=[early]) == []
    await desk.tick(1)
    assert await take() == ["b"]
    assert await take(done=[late], returned=[early]) == ["a"]
    await desk.tick(LEASE)
    assert await take(done=[early], arm=[late]) == ["b"]
