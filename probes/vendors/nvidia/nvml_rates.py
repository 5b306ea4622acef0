"""What NVML gives only as the difference of two samples: GPM's figures, and NVLink's traffic.

Nothing here waits. A read is compared with the one before it, so the first has no rates.
"""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pynvml as nvml

from probes.readings import MIB, Instance
from probes.vendors.nvidia.nvml_calls import Gpu

_SHORTEST_SECONDS = 0.11  # the GPU refreshes its counters every 100 ms

# GPM metric id -> the reading's name and scale factor.
_Metrics = Mapping[int, tuple[str, float]]
_OF_AN_INSTANCE: _Metrics = {
    1: ("compute_activity", 0.01),  # GRAPHICS_UTIL
    5: ("tensor_activity", 0.01),  # ANY_TENSOR_UTIL
    10: ("memory_activity", 0.01),  # DRAM_BW_UTIL
}
_OF_A_GPU: _Metrics = {**_OF_AN_INSTANCE, 20: ("pcie_transmit_rate", MIB), 21: ("pcie_receive_rate", MIB)}

_LINK_DATA_FIELDS = 138, 139  # KiB sent and received
_ALL_LINKS = 0xFFFFFFFF


class Rates:
    """One GPU's previous samples, kept for as long as the library is open."""

    def __init__(self) -> None:
        self._links = _LinkTraffic()
        self._profiles: dict[object, _Profile] = {}

    def read(self, gpu: Gpu, *, mig_mode: bool) -> None:
        readings = gpu.readings
        readings.values |= self._links.read(gpu)
        support = gpu.ask(nvml.nvmlGpmQueryDeviceSupport)
        parts: list[Instance | None] = [*readings.instances] if mig_mode else [None]
        # Instance ids are reused by a new layout, with fresh counters, so the key has more than the id.
        wanted = {part and (part.number, part.shape, *part.ids): part for part in parts}
        if not (support and support.isSupportedDevice):
            wanted = {}
        for gone in self._profiles.keys() - wanted.keys():
            self._profiles.pop(gone).free(gpu)
        for key, part in wanted.items():
            profile = self._profiles.setdefault(key, _Profile(part.number if part else None))
            (part or readings).values.update(profile.read(gpu))


@dataclass
class _Difference:
    """Rates between two samples. A read that comes too soon after the last gets the same answer."""

    sampled_at: float | None = field(default=None, init=False)  # None: there is nothing to compare with
    values: dict[str, float] = field(default_factory=dict, init=False)

    def read(self, gpu: Gpu) -> dict[str, float]:
        before = self.sampled_at
        if before is None or time.monotonic() - before >= _SHORTEST_SECONDS:
            self.sampled_at, self.values = None, {}
            if self.sample(gpu):
                self.sampled_at = time.monotonic()
                self.values = {} if before is None else self.compare(gpu, self.sampled_at - before)
        return self.values

    def sample(self, gpu: Gpu) -> bool:
        raise NotImplementedError

    def compare(self, gpu: Gpu, seconds: float) -> dict[str, float]:
        raise NotImplementedError


@dataclass
class _LinkTraffic(_Difference):
    older: int = 0
    newer: int = 0

    def sample(self, gpu: Gpu) -> bool:
        if "links_up" not in gpu.readings.values:  # a sum over no links is no measurement
            return False
        self.older, self.newer = self.newer, 0
        for number in _LINK_DATA_FIELDS:
            if (kibibytes := gpu.field(number, scope=_ALL_LINKS)) is None:
                return False
            self.newer += kibibytes << 10
        return True

    def compare(self, gpu: Gpu, seconds: float) -> dict[str, float]:
        was_reset = self.newer < self.older
        return {} if was_reset else {"link_rate": round((self.newer - self.older) / seconds)}


@dataclass
class _Profile(_Difference):
    """GPM metrics, from two sample buffers that are used alternately."""

    instance: int | None  # None: the whole GPU
    older: Any = None
    newer: Any = None

    def sample(self, gpu: Gpu) -> bool:
        self.older, self.newer = self.newer, self.older
        self.newer = self.newer or gpu.attempt("nvmlGpmSampleAlloc", nvml.nvmlGpmSampleAlloc)
        if self.newer is None:
            return False
        if self.instance is None:
            return gpu.ask(nvml.nvmlGpmSampleGet, self.newer) is not None
        return gpu.ask(nvml.nvmlGpmMigSampleGet, self.instance, self.newer) is not None

    def compare(self, gpu: Gpu, seconds: float) -> dict[str, float]:
        wanted = _OF_A_GPU if self.instance is None else _OF_AN_INSTANCE
        query = nvml.c_nvmlGpmMetricsGet_t(
            version=nvml.NVML_GPM_METRICS_GET_VERSION,
            numMetrics=len(wanted),
            sample1=self.older,
            sample2=self.newer,
        )
        for metric, number in zip(query.metrics, wanted, strict=False):
            metric.metricId = number
        if gpu.attempt("nvmlGpmMetricsGet", nvml.nvmlGpmMetricsGet, query) is None:
            return {}
        values = {}
        for metric, (number, (name, unit)) in zip(query.metrics, wanted.items(), strict=False):
            value = gpu.attempt(f"GPM metric {number}", _value_of, metric)
            if value is not None and 0 <= value < math.inf:  # a success can carry NaN
                values[name] = round(value * unit, 6)
        return values

    def free(self, gpu: Gpu) -> None:
        for buffer in filter(None, (self.older, self.newer)):
            gpu.attempt("nvmlGpmSampleFree", nvml.nvmlGpmSampleFree, buffer)


def _value_of(metric: Any) -> float:
    if metric.nvmlReturn:
        raise nvml.NVMLError(metric.nvmlReturn)
    return float(metric.value)
