"""Counts what each tenant uses. A killed replica's last counts are lost."""

import asyncio
import time
from collections import Counter, defaultdict

from aw_ledger.ledger import Ledger
from aw_ledger.usage import Account, Amounts
from aw_runtime.core.events import Started, Usage
from aw_runtime.core.spec import AgentSpec
from aw_runtime.core.state import State
from aw_serve.sessions.retry import LedgerRetry


def today() -> int:
    return int(time.time()) // 86_400


def _name(counter: tuple[str, str, int]) -> str:
    return ":".join(map(str, counter))


def _account(tenant: str, spec: AgentSpec, fallback: str | None = None) -> Account:
    model = fallback or ((llm := spec.llm) and (llm.model or llm.provider)) or ""
    return Account(today(), tenant, spec.agent_id, model)


class UsageCounter:
    """Counts are written in batches, so that a turn pays no round trip. A batch that fails is sent again as it was."""

    def __init__(self, ledger: Ledger, retry: LedgerRetry, writer: str) -> None:
        self._ledger, self._retry, self._writer = ledger, retry, writer
        self._tokens: Counter[tuple[str, str, int]] = Counter()
        self._next: defaultdict[Account, Amounts] = defaultdict(Amounts)
        self._sent: dict[Account, Amounts] = {}
        self._number = 0
        self._writing = asyncio.Lock()

    def add(self, state: State, usage: Usage) -> None:
        start = state.start
        amounts = self._next[account := _account(start.tenant, state.spec, usage.model)]
        amounts.tokens_in += usage.tokens_in
        amounts.tokens_out += usage.tokens_out
        amounts.cost_usd += usage.cost_usd or 0
        amounts.priced_calls += usage.cost_usd is not None
        amounts.unpriced_calls += usage.unpriced
        self._tokens[start.tenant, start.env, account.day] += usage.tokens_in + usage.tokens_out

    def add_turn(self, state: State) -> None:
        if state.iterations or state.tokens_in:
            self._next[_account(state.start.tenant, state.top.spec)].turns += 1

    async def tokens_today(self, start: Started) -> int:
        unwritten = self._tokens[counter := (start.tenant, start.env, today())]
        return unwritten + (await self._retry.try_once(self._ledger.usage.tokens(_name(counter))) or 0)

    async def cost_today(self, tenant: str) -> float:
        unwritten = sum(
            used.cost_usd for account, used in self._next.items() if account[:2] == (today(), tenant)
        )
        return unwritten + (await self._retry.try_once(self._ledger.usage.cost(tenant, today())) or 0)

    async def write(self) -> None:
        tokens, self._tokens = +self._tokens, Counter()
        adding = [self._ledger.usage.add_tokens(_name(counter), count) for counter, count in tokens.items()]
        await asyncio.gather(*map(self._retry.try_once, adding))
        await self._retry.try_once(self._write_batches())

    async def _write_batches(self) -> None:
        async with self._writing:
            await self._send()
            self._sent, self._next = self._next, defaultdict(Amounts)
            self._number += 1
            await self._send()

    async def _send(self) -> None:
        if self._sent:
            await self._ledger.usage.add(self._writer, self._number, self._sent)
            self._sent = {}
