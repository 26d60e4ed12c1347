"""Counters and histograms for one event loop. prometheus-client's own take a lock for each update."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector, CollectorRegistry
from prometheus_client.utils import floatToGoString

Labels = tuple[str, ...]
_BOUNDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, float("inf"))


class Counter(Collector):
    """`known` are values of its one label that start at 0, so that an alert sees their first rise."""

    def __init__(
        self, registry: CollectorRegistry, name: str, text: str, labels: Labels = (), known: Labels = ()
    ):
        self._about = (name, text, labels)
        self.values: defaultdict[Labels, float] = defaultdict(float, {(value,): 0 for value in known})
        if not labels:
            self.values[()] = 0
        registry.register(self)

    def add(self, *labels: str, amount: float = 1) -> None:
        self.values[labels] += amount

    def collect(self) -> Iterator[Metric]:
        name, text, labels = self._about
        family = CounterMetricFamily(name, text, labels=labels)
        for values, count in self.values.items():
            family.add_metric(values, count)
        yield family


class Seconds(Collector):
    def __init__(self, registry: CollectorRegistry, name: str, text: str, labels: Labels = ()):
        self._about = (name, text, labels)
        self._series: defaultdict[Labels, list[float]] = defaultdict(lambda: [0] * (len(_BOUNDS) + 1))
        """A count for each bucket, then the sum."""
        registry.register(self)

    def observe(self, seconds: float, *labels: str) -> None:
        series = self._series[labels]
        series[bisect_left(_BOUNDS, seconds)] += 1
        series[-1] += seconds

    def collect(self) -> Iterator[Metric]:
        name, text, labels = self._about
        family = HistogramMetricFamily(name, text, labels=labels)
        for values, (*counts, total) in self._series.items():
            family.add_metric(
                values, list(zip(map(floatToGoString, _BOUNDS), accumulate(counts), strict=True)), total
            )
        yield family
