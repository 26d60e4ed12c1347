"""Requests from JetStream and from core NATS."""

import asyncio

from aw_bridge.protocol.outcomes import Redeliver
from aw_bridge.worker.acks import HeldMessage
from aw_bridge.worker.delivery import Delivery
from aw_serve.dispatch.handler import Handler
from aw_serve.dispatch.rules.identity import CORE, STREAM, Dispatch, dedup_for

_MAX_REMEMBERED = 1_000_000


class MessageSource:
    """A `durable` ledger outlives a replica, and so knows what became of a message's earlier deliveries."""

    def __init__(self, handler: Handler, dedup: str, durable: bool) -> None:
        self._handler, self._dedup, self._durable = handler, dedup, durable
        self._put_back: dict[str, tuple[int, int]] = {}
        """For each message that we put back untouched: its deliveries by then, and how many of those were lost."""

    async def handle(self, delivery: Delivery) -> None:
        request, message = delivery.request, delivery.message
        dispatch = Dispatch(
            request=request,
            source=STREAM if delivery.in_stream else CORE,
            position=message.position,
            dedup=dedup_for(request, self._dedup),
            named_session=request.session_id,
            stored_at=delivery.stored_at,
            arrived=asyncio.get_running_loop().time(),
            deadline=delivery.deadline,
            fence=delivery.fence,
            recalled=delivery.recalled,
            lost_deliveries=self._lost_deliveries(message),
            shared_subject=delivery.shared_subject,
        )
        settled = await self._handler.handle(dispatch, delivery)
        put_back = settled.report.outcome == "set_aside" or isinstance(settled.outcome, Redeliver)
        if self._durable or not put_back or settled.report.agent:
            self._put_back.pop(message.position, None)
            return
        if len(self._put_back) > _MAX_REMEMBERED:
            # Only messages that other replicas took are left to pile up.
            self._put_back.clear()
        self._put_back[message.position] = message.deliveries, self._lost_deliveries(message)

    def _lost_deliveries(self, message: HeldMessage) -> int:
        """A delivery that didn't come here may have gone to a replica whose ledger died with it."""
        seen, lost = self._put_back.get(message.position, (0, 0))
        return 0 if self._durable else lost + max(0, message.deliveries - seen - message.deliveries_here)
