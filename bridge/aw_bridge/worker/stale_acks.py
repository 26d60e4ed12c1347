"""Clears a consumer of messages that it awaits an ack for, but that the stream no longer has.

A server that is killed may forget its last acks. It then tries to redeliver those messages for ever, and
with a hundred or so, nats-server 2.9 delivers nothing else.
"""

import asyncio
from contextlib import suppress
from itertools import chain

import structlog

from aw_bridge.connection.errors import Unavailable
from aw_bridge.connection.socket import Socket
from aw_bridge.jetstream.stored import stream_with_gaps
from aw_bridge.jetstream.topology import Topology, find_consumer

log = structlog.get_logger()
_PERIOD = 1
_AT_ONCE = 2000


async def clear_stale_acks(socket: Socket, topology: Topology) -> None:
    """Return once all that had been delivered at the start is accounted for."""
    horizon, last_floor = None, None
    while True:
        with suppress(Unavailable):
            consumer = await find_consumer(socket, topology)
            if not consumer or not consumer["num_ack_pending"]:
                return None
            floor = consumer["ack_floor"]["stream_seq"]
            horizon = horizon or consumer["delivered"]["stream_seq"]
            if floor >= horizon:
                return None
            if floor == last_floor and consumer["num_redelivered"]:
                return await _ack_what_is_gone(socket, topology, floor + 1, horizon + 1)
            last_floor = floor
        await asyncio.sleep(_PERIOD)


async def _ack_what_is_gone(socket: Socket, topology: Topology, first: int, end: int) -> None:
    """Only numbers in the gaps between the stream's messages are acked, so no request can be harmed."""
    stream = await stream_with_gaps(socket, topology.stream)
    if not stream or stream["state"]["last_seq"] + 1 < end:
        return  # The stream has been made again.
    state, prefix = stream["state"], f"$JS.ACK.{topology.stream}.{topology.consumer}.1".encode()
    oldest = state["first_seq"] if state["messages"] else end
    count = 0
    for sequence in chain(range(first, min(oldest, end)), state.get("deleted") or ()):
        if first <= sequence < end:
            socket.send(b"%b.%d.0.0.0" % (prefix, sequence), b"+ACK")
            count += 1
            if count % _AT_ONCE == 0:
                await socket.confirm()
    log.info("acked messages that the stream no longer has", count=count)
