"""Chooses which tenant gets a replica's next slot. The ledger's `lua/lib/stride.lua` does so for the whole fleet."""

from collections.abc import Mapping


class StrideScheduler:
    """Each tenant has a pass, and the lowest goes next. A turn adds the inverse of the tenant's weight to its pass."""

    def __init__(self) -> None:
        self._passes: dict[str, float] = {}
        self._clock = 0.0
        """The lowest pass that a tenant may have, so that none gains credit while it has nothing to run."""

    def choose(self, weights: Mapping[str, float], slots: int, slots_in_use: Mapping[str, int]) -> str:
        """Choose among `weights`. A tenant that has its share is skipped, so that long turns don't take every slot."""
        total = sum(weights.values())
        for tenant in weights.keys() - self._passes.keys():
            self._passes[tenant] = self._clock
        in_order = sorted(weights, key=lambda tenant: (self._passes[tenant], tenant))
        below_share = (t for t in in_order if slots_in_use.get(t, 0) < slots * weights[t] / total)
        chosen = next(below_share, in_order[0])
        for skipped in in_order[: in_order.index(chosen)]:
            self._passes[skipped] = self._passes[chosen]
        self._clock = max(self._clock + 1 / total, self._passes[chosen])
        self._passes[chosen] += 1 / weights[chosen]
        self._passes = {t: at for t, at in self._passes.items() if t in weights or at > self._clock}
        return chosen
