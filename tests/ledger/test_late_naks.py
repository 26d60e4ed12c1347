"""The nak that sets a request aside may reach NATS after another replica has recalled the request."""

import pytest

from aw_ledger import limits
from aw_ledger.records import Aside, Claim, SetAside, Wait
from aw_ledger.transport.access import RedisAccess
from tests.ledger.clock import Clock
from tests.ledger.test_ledger import Desk

LEASE, ACK_WAIT, DUE = 10, 10, 300


@pytest.fixture(params=["memory", "redis"])
async def desk(request, redis_url, monkeypatch):
    monkeypatch.setattr(limits, "MAX_WAITING", 2)
    clock = Clock(monkeypatch)
    desk = Desk(RedisAccess(redis_url) if request.param == "redis" else None, LEASE)
    monkeypatch.setattr(desk.ledger._scripts, "healthy_ms", lambda _: 10**9)
    desk.tick = lambda seconds: clock.tick(seconds, desk.ledger)
    await desk.tick(0)
    yield desk
    await desk.ledger.aclose()


async def set_aside(desk, place, *, queue_is_full=False):
    earlier = [desk.ticket(1), desk.ticket(2)] if queue_is_full else []
    for ticket in earlier:
        await desk.begin(ticket, "queue")
    assert isinstance(await desk.begin(desk.ticket(place), Aside("ack", DUE, DUE), ack_wait=DUE), SetAside)
    for ticket in earlier:
        await desk.begin(ticket)
        await desk.commit(ticket)


async def after_waiting(desk, ticket, seconds):
    """What the ticket is told once it has waited for so long, and has given any lapsed entry a lease to renew."""
    for pause in (seconds - LEASE, LEASE):
        await desk.tick(pause)
        begun = await desk.begin(ticket, ack_wait=ACK_WAIT)
    return begun


@pytest.mark.parametrize("queue_was_full", [False, True])
@pytest.mark.parametrize("its_replica", ["dies before it runs", "dies mid-turn", "puts it back"])
async def test_a_recalled_request_keeps_its_place_until_it_was_due(desk, its_replica, queue_was_full):
    await set_aside(desk, 5, queue_is_full=queue_was_full)
    recalled, later = desk.ticket(5), desk.ticket(6)
    await desk.begin(recalled, "queue" if its_replica == "dies before it runs" else "take", recalled=True)
    if its_replica == "dies mid-turn":
        await desk.flush(recalled, b"a")
    elif its_replica == "puts it back":
        await desk.ledger.release(recalled, keep_place=True)
    assert await after_waiting(desk, later, DUE) == Wait(False, 1)
    assert isinstance(await after_waiting(desk, later, ACK_WAIT + 3 * LEASE), Claim)


async def test_a_recalled_requests_lease_lasts_no_longer_than_any_other(desk):
    await set_aside(desk, 5)
    assert isinstance(await desk.begin(desk.ticket(5), recalled=True), Claim)
    await desk.tick(LEASE)
    assert not (await desk.ledger.status(desk.session)).leased
