"""NVIDIA, through NVML."""

from __future__ import annotations

import ctypes

import pynvml as nvml

from probes.readings import MIB, NOT_LISTED, WHOLE, Readings
from probes.vendors.nvidia.nvml_calls import Gpu, call
from probes.vendors.nvidia.nvml_health import check

_MEMORY_TEMPERATURE_FIELD = 82
_FAMILIES = {
    3: "kepler",
    5: "maxwell",
    6: "pascal",
    9: "hopper",
    10: "blackwell",
    12: "blackwell",
    13: "rubin",
}


class Library:
    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)  # pynvml asks for it by name, and gets this one
        nvml.nvmlInit()

    def read(self, address: str) -> Readings:
        readings = Readings()
        gpu = Gpu(self._library, readings)
        try:
            gpu.handle = nvml.nvmlDeviceGetHandleByPciBusId(address)
        except nvml.NVMLError as error:
            readings.checked = False
            if error.value == nvml.NVML_ERROR_NOT_FOUND:
                readings.faults[NOT_LISTED] = "the driver has taken it, and NVML does not list it"
            else:
                gpu.note_failure("nvmlDeviceGetHandleByPciBusId", error, health=True)
        else:
            check(gpu)  # first, so that its failures are the ones that a verdict names
            for read in (_read_links, _read_partitions, _read_values, _read_traits):
                read(gpu)
        if cuda := gpu.attempt("nvmlSystemGetCudaDriverVersion", nvml.nvmlSystemGetCudaDriverVersion):
            major, minor = str(cuda // 1000), str(cuda % 1000 // 10)
            readings.traits |= {
                "runtimeMajor": major,
                "runtimeMinor": minor,
                "runtimeVersion": f"{major}.{minor}",
            }
        return readings


def _read_values(gpu: Gpu) -> None:
    ask, readings = gpu.ask, gpu.readings

    def put(name: str, value: float | None, scale: float = 1) -> None:
        if value is not None:
            readings.values[name] = value * scale if scale >= 1 else value / round(1 / scale)

    put("temperature", ask(nvml.nvmlDeviceGetTemperature, nvml.NVML_TEMPERATURE_GPU))
    put("memory_temperature", gpu.field(_MEMORY_TEMPERATURE_FIELD) or None)  # 0 without that sensor
    put("power", ask(nvml.nvmlDeviceGetPowerUsage), 1e-3)
    put("power_limit", ask(nvml.nvmlDeviceGetEnforcedPowerLimit), 1e-3)
    put("energy", ask(nvml.nvmlDeviceGetTotalEnergyConsumption), 1e-3)
    put("clock", ask(nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_SM), 1e6)
    put("memory_clock", ask(nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_MEM), 1e6)
    put("pcie_replays", ask(nvml.nvmlDeviceGetPcieReplayCounter))
    memory = ask(nvml.nvmlDeviceGetMemoryInfo, nvml.nvmlMemory_v2) or ask(nvml.nvmlDeviceGetMemoryInfo)
    for part in ("total", "used", "free", "reserved"):
        put(f"memory_{part}", getattr(memory, part, None))
    busy = ask(nvml.nvmlDeviceGetUtilizationRates)
    put("utilization", getattr(busy, "gpu", None), 1e-2)
    put("memory_utilization", getattr(busy, "memory", None), 1e-2)
    put("encoder_utilization", (ask(nvml.nvmlDeviceGetEncoderUtilization) or [None])[0], 1e-2)
    put("decoder_utilization", (ask(nvml.nvmlDeviceGetDecoderUtilization) or [None])[0], 1e-2)
    put(
        "ecc_corrected",
        ask(nvml.nvmlDeviceGetTotalEccErrors, nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, nvml.NVML_VOLATILE_ECC),
    )


def _read_links(gpu: Gpu) -> None:
    """A count or a list with a link missing would pass for a link that is down, so it is left out."""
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


def _read_traits(gpu: Gpu) -> None:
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


def _read_partitions(gpu: Gpu) -> None:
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
