"""The timers in one process's memory. They follow `lua/timers.lua`, under the same tests."""

import heapq
from collections import defaultdict
from collections.abc import Callable

from aw_ledger.timers import Changes, Lane, Wanted


class MemoryTimers:
    def __init__(self, lease_seconds: float, now: Callable[[], int]) -> None:
        self._lease, self._now = int(lease_seconds * 1000), now
        self._armed: defaultdict[Lane, dict[str, int]] = defaultdict(dict)
        self._order: defaultdict[Lane, list[tuple[int, str]]] = defaultdict(list)
        self._out: defaultdict[Lane, dict[str, int]] = defaultdict(dict)

    async def exchange(self, changes: Changes) -> list[list[str]]:
        ms = self._now() // 1000
        for lane, name, _ in changes.disarm:
            self._armed[lane].pop(name, None)
            if len(self._order[lane]) > 2 * len(self._armed[lane]) + 1000:
                self._order[lane] = sorted((due, other) for other, due in self._armed[lane].items())
        for lane, name, _ in changes.done:
            self._out[lane].pop(name, None)
        for lane, name, due in changes.arm:
            self._armed[lane][name] = due
            heapq.heappush(self._order[lane], (due, name))
        for alarms, lapses in ((changes.held, ms + self._lease), (changes.returned, 0)):
            for lane, name, _ in alarms:
                self._out[lane][name] = lapses
        return [self._give(wanted, ms) for wanted in changes.wanted]

    def _give(self, wanted: Wanted, ms: int) -> list[str]:
        armed, order, out = self._armed[wanted.lane], self._order[wanted.lane], self._out[wanted.lane]
        names = [name for lapses, name in sorted((at, name) for name, at in out.items() if at <= ms)][
            : wanted.most
        ]
        while order and len(names) < wanted.most and order[0][0] <= wanted.due_by:
            due, name = heapq.heappop(order)
            if armed.get(name) == due:
                del armed[name]
                names.append(name)
        out.update(dict.fromkeys(names, ms + self._lease))
        return names
