"""The backlog in Redis. One queue's keys share a hash tag, so that one script can choose among its tenants."""

import json
from typing import Any

from aw_ledger.backlog import Answer, Hint, Offer, Queued, Rank
from aw_ledger.scripts import Scripts


def _written(tenant: str, hint: Hint) -> str:
    return f"{tenant} {hint.rank:d}{hint.position} {hint.due} {hint.session} {hint.reference}"


def _read(written: bytes) -> tuple[str, Hint]:
    tenant, ranked, due, session, reference = written.decode().split(" ")
    return tenant, Hint(session, ranked[1:], reference, int(due), Rank(int(ranked[0])))


class RedisBacklog:
    def __init__(self, scripts: Scripts, key: str) -> None:
        self._scripts, self._key = scripts, key
        self._digest = ""

    async def exchange(self, offer: Offer) -> Answer:
        sent: dict[str, Any] = {
            "replica": offer.replica,
            "calm": self._scripts.calm_ms(self._key),
            "digest": offer.table.digest,
            "changed": offer.table.digest != self._digest,
            "holdings": offer.holdings,
            "ended": offer.ended,
            "hints": [_written(*listed) for listed in offer.hints],
            "received": [_written(*listed) for listed in offer.received],
            "unlisted": offer.unlisted,
            "refunds": offer.refunds,
            "asks": offer.asks,
            "recalls": offer.recalls,
            "wanted": offer.wanted,
            "slots": offer.slots,
            "in_slots": offer.in_slots,
        }
        if not (reply := await self._scripts.run("exchange", [self._key], json.dumps(sent))):
            sent["table"] = {"": offer.table.default, **offer.table.named}
            reply = await self._scripts.run("exchange", [self._key], json.dumps(sent))
        self._digest = offer.table.digest
        recalled, granted, depths, contenders, news, retry_ms = reply
        retry = None if retry_ms < 0 else retry_ms / 1000
        return Answer(
            [*map(_read, recalled)],
            granted,
            {t.decode(): depth for t, depth in depths},
            contenders,
            bool(news),
            retry,
        )

    async def queued(self) -> dict[str, Queued]:
        found = await self._scripts.run("queued", [self._key])
        return {tenant.decode(): Queued(count, bool(held)) for tenant, count, held in found}

    def hand_back(self) -> list[Hint]:
        return []
