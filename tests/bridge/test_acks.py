import asyncio

from aw_bridge.connection.access import NatsAccess
from aw_bridge.connection.link import Link
from aw_bridge.jetstream.topology import Topology
from aw_bridge.worker.acks import Acks


async def test_acks_that_wait_for_a_look_at_the_stream_go_on_in_one_tick(nats_url):
    """A busy replica's ticks are long, and each ack that waits holds a slot."""
    link = Link(NatsAccess((nats_url,)))
    connection, acks = asyncio.create_task(link.run()), Acks(link, Topology())
    looks = [asyncio.create_task(acks.look()) for _ in range(100)]
    await looks[0]
    await asyncio.sleep(0)
    done = sum(look.done() for look in looks)
    connection.cancel()
    await asyncio.wait([connection])
    assert done == 100
