"""Counters and histograms for the path that every turn takes.

prometheus-client's own take a lock for each addition, which comes to a twentieth of a short turn. A replica has one
event loop, so these are plain sums, which the library collects.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

_BOUNDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, float("inf"))


class Counts:
    """Add to `of`, under the labels' values."""

    def __init__(self, registry: CollectorRegistry, name: str, meaning: str, labels: Sequence[str]) -> None:
        self.of: defaultdict[tuple[str, ...], float] = defaultdict(float)
        self._name, self._meaning, self._labels = name, meaning, labels
        registry.register(self)

    def collect(self) -> Iterator[CounterMetricFamily]:
        family = CounterMetricFamily(self._name, self._meaning, labels=self._labels)
        for values, count in self.of.items():
            family.add_metric(values, count)
        yield family


class Times:
    def __init__(self, registry: CollectorRegistry, name: str, meaning: str, labels: Sequence[str]) -> None:
        self._of: defaultdict[tuple[str, ...], list[float]] = defaultdict(lambda: [0] * (len(_BOUNDS) + 1))
        """Each bucket's count, and then the sum."""
        self._name, self._meaning, self._labels = name, meaning, labels
        if not labels:
            self._of[()] = [0] * (len(_BOUNDS) + 1)
        registry.register(self)

    def observe(self, seconds: float, *values: str) -> None:
        series = self._of[values]
        series[bisect_left(_BOUNDS, seconds)] += 1
        series[-1] += seconds

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._meaning, labels=self._labels)
        for values, (*counts, total) in self._of.items():
            family.add_metric(
                values, [*zip(map(floatToGoString, _BOUNDS), accumulate(counts), strict=True)], total
            )
        yield family
