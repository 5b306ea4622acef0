"""What the agent counts about itself. The Prometheus client is imported for the first scrape."""

from __future__ import annotations

import threading
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING

from agent import __version__

if TYPE_CHECKING:
    from prometheus_client import Metric

    from agent.metrics.text import PageWriter

_BUCKETS = (0.0001, 0.001, 0.01, 0.1, 1.0)
_COUNTERS = {
    "accelnode_module_loads": ("Runs of modprobe.", ("vendor", "module", "result")),
    "accelnode_rpcs": ("Calls from the kubelet.", ("resource", "method", "code")),
    "accelnode_api_requests": ("Requests to the API server.", ("method", "code")),
}


class Metrics:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: dict[str, Counter[tuple[str, ...]]] = {name: Counter() for name in _COUNTERS}
        self._rpc_buckets: dict[str, list[int]] = defaultdict(lambda: [0] * (len(_BUCKETS) + 1))
        self._rpc_seconds: dict[str, float] = defaultdict(float)

    def page(self) -> bytes:
        from prometheus_client import PROCESS_COLLECTOR

        with self._lock:
            own = list(self.collect())
        return self._writer.write([*PROCESS_COLLECTOR.collect(), *own])

    @cached_property
    def _writer(self) -> PageWriter:
        from agent.metrics.text import PageWriter

        return PageWriter()

    def collect(self) -> Iterator[Metric]:
        from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, InfoMetricFamily

        yield InfoMetricFamily("accelnode_build", "The agent's version.", {"version": __version__})
        for name, (about, labels) in _COUNTERS.items():
            counter = CounterMetricFamily(name, about, labels=labels)
            for values, count in self._counts[name].items():
                counter.add_metric(values, count)
            yield counter
        durations = HistogramMetricFamily(
            "accelnode_rpc_duration_seconds", "Time to answer the kubelet.", labels=["method"]
        )
        for method, counts in self._rpc_buckets.items():
            buckets = zip((*map(str, _BUCKETS), "+Inf"), accumulate(counts), strict=True)
            durations.add_metric([method], list(buckets), self._rpc_seconds[method])
        yield durations

    def count_load(self, vendor: str, module: str, result: str) -> None:
        with self._lock:
            self._counts["accelnode_module_loads"][vendor, module, result] += 1

    def count_rpc(self, resource: str, method: str, code: str, seconds: float | None) -> None:
        with self._lock:
            self._counts["accelnode_rpcs"][resource, method, code] += 1
            if seconds is not None:
                self._rpc_buckets[method][bisect_left(_BUCKETS, seconds)] += 1
                self._rpc_seconds[method] += seconds

    def count_request(self, method: str, code: str) -> None:
        with self._lock:
            self._counts["accelnode_api_requests"][method, code] += 1
