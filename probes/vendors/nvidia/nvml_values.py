"""What NVML measures on a GPU."""

from __future__ import annotations

import pynvml as nvml

from probes.vendors.nvidia.nvml_calls import Gpu

_MEMORY_TEMPERATURE_FIELD = 82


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
