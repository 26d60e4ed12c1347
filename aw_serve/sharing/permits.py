"""What this replica holds of the tenants that have limits, and what it is asking the fleet for."""

import asyncio
from collections import Counter
from collections.abc import Callable

from aw_ledger.backlog import NO_LIMIT, Ask, Holding, Permission, Terms
from aw_serve.tenants.tenants import Tenants

Asked = list[tuple[Ask, list["Permit"]]]


class Permits:
    def __init__(self, tenants: Tenants, on_change: Callable[[], None]) -> None:
        self.tenants, self.on_change = tenants, on_change
        self.refunds: list[str] = []
        self.running: Counter[str] = Counter()
        self.waiting: Counter[str] = Counter()
        self.asking: dict[tuple[str, Permission], dict[Permit, None]] = {}
        self.ended: set[str] = set()

    def holdings(self) -> dict[str, Holding]:
        self.running, self.waiting = +self.running, +self.waiting
        since = {
            tenant: next(iter(line)).sent_at
            for (tenant, permission), line in self.asking.items()
            if permission == "start"
        }
        return {
            tenant: Holding(self.running[tenant], self.waiting[tenant], since.get(tenant, 0))
            for tenant in (*self.running, *self.waiting, *since)
        }

    def asks(self) -> Asked:
        """What is being asked for, with the permits that ask. New turns come last."""
        lines = sorted(self.asking.items(), key=lambda item: item[0][1] == "start")
        return [(Ask(tenant, permission, len(line)), [*line]) for (tenant, permission), line in lines]

    def answer(self, asked: Asked, granted: list[int]) -> None:
        for (ask, permits), count in zip(asked, granted, strict=True):
            for number, permit in enumerate(permits):
                if permit in self.asking.get((ask.tenant, ask.permission), ()):
                    permit.hear(ask.permission, number < count)
                elif number < count:
                    self.refunds += [ask.tenant] * (ask.permission == "start")
                    self.release(ask.tenant)

    def release(self, tenant: str) -> None:
        self.ended.add(tenant)
        self.on_change()


class Permit:
    """What one request may do under its tenant's limits."""

    def __init__(self, permits: Permits, tenant: str, sent_at: int) -> None:
        self._permits, self._tenant, self.sent_at = permits, tenant, sent_at
        self.paid = False
        """The request has been counted against its tenant's rate."""
        self.wake: Callable[[], None] = lambda: None
        self._running = self._waiting = self._charged = False
        self._asking: Permission | None = None
        self._heard = asyncio.Event()

    @property
    def _terms(self) -> Terms:
        return self._permits.tenants.table[self._tenant]

    @property
    def may_run(self) -> bool:
        return self._running or not self._terms.limits_running

    async def ask_to_run(self, *, new: bool) -> None:
        """Return with the fleet's first answer. After a no, the permit goes on asking, and calls `wake` at a yes."""
        if not self._asking:
            await self._ask("start" if new and not self.paid else "continue")

    async def ask_to_wait(self) -> bool:
        if self._waiting or self._terms.max_queued == NO_LIMIT:
            return True
        asked = self._asking
        await self._ask("wait")
        self._withdraw()
        if asked and self._waiting:
            self._join(asked)
        return self._waiting

    def hear(self, permission: Permission, granted: bool) -> None:
        self._heard.set()
        if granted:
            self._withdraw()
            if permission == "wait":
                self.count_waiting()
            else:
                self.count_running(charged=permission == "start")
            self.wake()

    def count_running(self, *, charged: bool) -> None:
        self._charged |= charged
        self._running = self.paid = True
        self._permits.running[self._tenant] += 1

    def count_waiting(self) -> None:
        if not self._waiting and self._terms.max_queued != NO_LIMIT:
            self._waiting = True
            self._permits.waiting[self._tenant] += 1

    def stop_running(self) -> None:
        self._withdraw()
        if self._running:
            self._running = False
            self._permits.running[self._tenant] -= 1
            self._permits.release(self._tenant)

    def stop_waiting(self) -> None:
        if self._waiting:
            self._waiting = False
            self._permits.waiting[self._tenant] -= 1
            self._permits.on_change()

    def close(self, *, refund: bool) -> None:
        if refund and self._charged:
            self._permits.refunds.append(self._tenant)
        self.stop_running()
        self.stop_waiting()

    async def _ask(self, permission: Permission) -> None:
        self._withdraw()
        self._join(permission)
        self._heard.clear()
        self._permits.on_change()
        await self._heard.wait()

    def _join(self, permission: Permission) -> None:
        self._asking = permission
        self._permits.asking.setdefault((self._tenant, permission), {})[self] = None

    def _withdraw(self) -> None:
        if self._asking:
            key, self._asking = (self._tenant, self._asking), None
            del self._permits.asking[key][self]
            if not self._permits.asking[key]:
                del self._permits.asking[key]
