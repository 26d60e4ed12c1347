"""The last valid version of the tenants file. With no file, every tenant has a weight of 1 and no limit."""

import asyncio
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import structlog

from aw_ledger.backlog import NO_LIMIT, Table
from aw_runtime.engine.usercode import in_thread
from aw_serve.packs.fault import PackFault
from aw_serve.settings import SettingsError

log = structlog.get_logger()
RELOAD_SECONDS = 1
OTHERS = "(other)"
"""The metrics' label for tenants that the file doesn't name. No tenant can be called that."""


class Tenants:
    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._content: bytes | None = None
        self.table = Table()
        self.fault: str | None = None
        """Why the file's current content was refused, if it was."""
        self._daily_costs: Mapping[str, float | None] = {}
        if path:
            try:
                self._adopt(path, path.read_bytes())
            except (OSError, PackFault) as error:
                raise SettingsError(f"AW_SERVE_TENANTS: {error}") from None

    def daily_cost(self, tenant: str) -> float | None:
        return self._daily_costs.get(tenant, self._daily_costs[""]) if self._daily_costs else None

    def describe(self, tenant: str) -> str:
        """Return the tenant's weight and limits as text, such as "weight 2, max_queued 10"."""
        terms = self.table[tenant]._asdict() | {"daily_cost_usd": self.daily_cost(tenant)}
        return ", ".join(
            f"{name} {value:g}" for name, value in terms.items() if value not in (None, NO_LIMIT)
        )

    def label(self, tenant: str) -> str | None:
        """Return the tenant's label in metrics, or None if there is no tenants file."""
        return (tenant if tenant in self.table.named else OTHERS) if self._path else None

    def labels(self) -> list[str]:
        return [*self.table.named, OTHERS] if self._path else []

    async def keep_reloading(self) -> None:
        while path := self._path:
            await asyncio.sleep(RELOAD_SECONDS)
            try:
                if (content := await in_thread(path.read_bytes)) != self._content:
                    await in_thread(partial(self._adopt, path, content))
                    log.info("read the tenants file", tenants=len(self.table.named))
                    self.fault = None
            except (OSError, PackFault) as error:
                if str(error) != self.fault:
                    log.error("the tenants file was refused, so the last good one stays", error=str(error))
                self.fault = str(error)
                self._content = None if isinstance(error, OSError) else self._content

    def _adopt(self, path: Path, content: bytes) -> None:
        from aw_serve.tenants.file import read_rules  # Imported late, since the YAML library is slow to load.

        self._content = content
        self.table, self._daily_costs = read_rules(path, content)
