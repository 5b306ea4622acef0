"""What NVML says that a GPU is, and which MIG devices it has."""

from __future__ import annotations

import pynvml as nvml

from probes.readings import MIB, WHOLE
from probes.vendors.nvidia.nvml_calls import Gpu, call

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


def read_partitions(gpu: Gpu) -> None:
    """A partial answer is left out, so that the ids already published stay."""
    modes = gpu.ask(nvml.nvmlDeviceGetMigMode)
    if modes and modes[0] != nvml.NVML_DEVICE_MIG_ENABLE:
        gpu.readings.traits["partitions"] = WHOLE
    elif modes and (slots := gpu.ask(nvml.nvmlDeviceGetMaxMigDeviceCount)) is not None:
        partitions = [gpu.attempt("MIG devices", _partition, gpu.handle, index) for index in range(slots)]
        if None not in partitions:
            gpu.readings.traits["partitions"] = " ".join(filter(None, partitions))


def _partition(gpu: object, index: int) -> str:
    try:
        mig = nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, index)
    except nvml.NVMLError as error:
        if error.value == nvml.NVML_ERROR_NOT_FOUND:  # an empty slot
            return ""
        raise
    name = f"gi{nvml.nvmlDeviceGetGpuInstanceId(mig)}/ci{nvml.nvmlDeviceGetComputeInstanceId(mig)}"
    shape = call(nvml.nvmlDeviceGetName, mig).rpartition("MIG ")[2]  # "NVIDIA A30 MIG 1g.6gb"
    return f"{name},{shape},{call(nvml.nvmlDeviceGetUUID, mig)}"


def _family(major: int, minor: int) -> str:
    if major == 7:
        return "volta" if minor < 5 else "turing"
    if major == 8:
        return "ampere" if minor < 9 else "ada-lovelace"
    return _FAMILIES.get(major, "undefined")
