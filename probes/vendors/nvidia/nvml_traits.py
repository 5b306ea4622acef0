"""A GPU's fixed traits from NVML, such as its name, UUID and architecture."""

from __future__ import annotations

import pynvml as nvml

from probes.readings import MIB
from probes.vendors.nvidia.nvml_calls import Gpu
from probes.vendors.nvidia.nvml_vgpu import read_vgpu

_FAMILIES = {
    3: "kepler",
    5: "maxwell",
    6: "pascal",
    9: "hopper",
    10: "blackwell",
    12: "blackwell",
    13: "rubin",
}


def read_cuda_version(gpu: Gpu) -> None:
    if cuda := gpu.attempt("nvmlSystemGetCudaDriverVersion", nvml.nvmlSystemGetCudaDriverVersion):
        major, minor = str(cuda // 1000), str(cuda % 1000 // 10)
        gpu.readings.traits |= {
            "runtimeMajor": major,
            "runtimeMinor": minor,
            "runtimeVersion": f"{major}.{minor}",
        }


def read_traits(gpu: Gpu) -> None:
    ask, readings = gpu.ask, gpu.readings
    traits = {
        "index": ask(nvml.nvmlDeviceGetIndex),
        "product": ask(nvml.nvmlDeviceGetName),
        "uuid": ask(nvml.nvmlDeviceGetUUID),
        "serial": ask(nvml.nvmlDeviceGetSerial),
        "firmware": ask(nvml.nvmlDeviceGetVbiosVersion) or None,
    }
    if "memory_total" in readings.values:
        traits["memory"] = int(readings.values["memory_total"]) // MIB
    if capability := ask(nvml.nvmlDeviceGetCudaComputeCapability):
        traits |= {
            "computeMajor": capability[0],
            "computeMinor": capability[1],
            "family": _family(*capability),
        }
    readings.traits |= {name: str(value) for name, value in traits.items() if value is not None}
    read_vgpu(gpu)


def _family(major: int, minor: int) -> str:
    if major == 7:
        return "volta" if minor < 5 else "turing"
    if major == 8:
        return "ampere" if minor < 9 else "ada-lovelace"
    return _FAMILIES.get(major, "undefined")
