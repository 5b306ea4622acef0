"""What NVML measures on a GPU."""

from __future__ import annotations

from functools import partial

import pynvml as nvml

from probes.vendors.nvidia.nvml_calls import Gpu

_MEMORY_TEMPERATURE_FIELD = 82
_VGPU_FEATURE = 1


def read_values(gpu: Gpu) -> None:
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
    readings.values |= memory_of(gpu, gpu.handle)
    put("vgpu_licensed", _is_licensed(gpu))
    busy = ask(nvml.nvmlDeviceGetUtilizationRates)
    put("utilization", getattr(busy, "gpu", None), 1e-2)
    put("memory_utilization", getattr(busy, "memory", None), 1e-2)
    put("encoder_utilization", (ask(nvml.nvmlDeviceGetEncoderUtilization) or [None])[0], 1e-2)
    put("decoder_utilization", (ask(nvml.nvmlDeviceGetDecoderUtilization) or [None])[0], 1e-2)
    put(
        "ecc_corrected",
        ask(nvml.nvmlDeviceGetTotalEccErrors, nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, nvml.NVML_VOLATILE_ECC),
    )


def memory_of(gpu: Gpu, handle: object) -> dict[str, float]:
    """The memory readings of `handle`, which is the GPU or one of its MIG devices."""
    ask = partial(gpu.attempt, "nvmlDeviceGetMemoryInfo", nvml.nvmlDeviceGetMemoryInfo, handle)
    memory = ask(nvml.nvmlMemory_v2) or ask()
    parts = "total", "used", "free", "reserved"
    return {f"memory_{part}": getattr(memory, part) for part in parts if hasattr(memory, part)}


def _is_licensed(gpu: Gpu) -> int | None:
    """The vGPU licence status as DCGM gives it: 0 if the GPU takes no licence, None for another product's."""
    if (answer := gpu.ask(nvml.nvmlDeviceGetGridLicensableFeatures)) is None:
        return None
    if not answer.isGridLicenseSupported:
        return 0
    features = answer.gridLicensableFeatures[: answer.licensableFeaturesCount]
    return next((int(each.featureState > 0) for each in features if each.featureCode == _VGPU_FEATURE), None)
