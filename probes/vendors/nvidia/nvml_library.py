"""NVIDIA, through NVML."""

from __future__ import annotations

import ctypes
from collections import defaultdict

from probes.lazy_imports import defer, defer_callable
from probes.readings import NOT_LISTED, Readings

# pynvml imports find_library and never calls it. It would load subprocess, shutil and tempfile.
with defer_callable(defer("ctypes.util"), "find_library"):
    import pynvml as nvml

    from probes.vendors.nvidia.nvml_calls import Gpu
    from probes.vendors.nvidia.nvml_health import check
    from probes.vendors.nvidia.nvml_instances import read_instances
    from probes.vendors.nvidia.nvml_partitions import read_partitions
    from probes.vendors.nvidia.nvml_rates import Rates
    from probes.vendors.nvidia.nvml_traits import read_cuda_version, read_traits
    from probes.vendors.nvidia.nvml_values import read_values


class Library:
    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)  # preloaded, so that pynvml gets this copy when it loads by name
        nvml.nvmlInit()
        self._rates: dict[str, Rates] = defaultdict(Rates)  # by address

    def read(self, address: str) -> Readings:
        readings = Readings()
        gpu = Gpu(self._library, readings)
        try:
            gpu.handle = nvml.nvmlDeviceGetHandleByPciBusId(address)
        except nvml.NVMLError as error:
            readings.checked = False
            if error.value == nvml.NVML_ERROR_NOT_FOUND:
                readings.faults[NOT_LISTED] = "it is bound to the driver, but NVML does not list it"
            else:
                gpu.note_failure("nvmlDeviceGetHandleByPciBusId", error, health=True)
        else:
            check(gpu)  # first, so that its failures are the ones reported
            for read in (_read_links, read_partitions, read_values, read_traits):
                read(gpu)
            self._rates[address].read(gpu, mig_mode=read_instances(gpu))
        read_cuda_version(gpu)
        return readings


def _read_links(gpu: Gpu) -> None:
    """Adds NVLink counts and peers, but only if complete, since a missing link would look down."""
    readings = gpu.readings
    # Past its last link a GPU answers "not supported" or "invalid argument".
    states = {
        link: gpu.ask(nvml.nvmlDeviceGetNvLinkState, link, health=True, probing=True)
        for link in range(nvml.NVML_NVLINK_MAX_LINKS)
    }
    up = [link for link, state in states.items() if state]
    known = sum(state is not None for state in states.values())
    if known and "nvmlDeviceGetNvLinkState" not in readings.failures:
        readings.values |= {"links_up": len(up), "links_down": known - len(up)}
        peers = [peer for link in up if (peer := gpu.ask(nvml.nvmlDeviceGetNvLinkRemotePciInfo, link))]
        if "nvmlDeviceGetNvLinkRemotePciInfo" not in readings.failures:
            readings.traits["peers"] = " ".join(f"{p.domain:04x}:{p.bus:02x}:{p.device:02x}.0" for p in peers)
