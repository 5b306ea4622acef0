"""A GPU's MIG instances, as things to measure. The MIG devices within one share its memory and counters."""

from __future__ import annotations

import re

import pynvml as nvml

from probes.readings import WHOLE, Instance
from probes.vendors.nvidia.nvml_calls import Gpu, call
from probes.vendors.nvidia.nvml_values import memory_of

_BEFORE_THE_PROFILE = re.compile(r".*MIG (\d+c\.)?")  # "NVIDIA H100 80GB HBM3 MIG 1c.3g.40gb"


def read_instances(gpu: Gpu) -> bool:
    """Adds the MIG instances, and returns whether MIG is on. A failing slot loses only its own instance."""
    if gpu.readings.traits.get("partitions") == WHOLE:
        return False
    modes = gpu.ask(nvml.nvmlDeviceGetMigMode)
    if not modes or modes[0] != nvml.NVML_DEVICE_MIG_ENABLE:
        return False
    instances: dict[int, Instance] = {}
    for slot in range(gpu.ask(nvml.nvmlDeviceGetMaxMigDeviceCount) or 0):
        if found := gpu.attempt("MIG devices", _device_in, gpu.handle, slot):
            handle, number, name, uuid = found
            if number not in instances:
                shape = _BEFORE_THE_PROFILE.sub("", name)
                instances[number] = Instance(number, shape, values=memory_of(gpu, handle))
            instances[number].ids.append(uuid)
    gpu.readings.instances = [instances[number] for number in sorted(instances)]
    return True


def _device_in(gpu: object, slot: int) -> tuple[object, int, str, str] | None:
    try:
        mig = nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, slot)
    except nvml.NVMLError as error:
        if error.value == nvml.NVML_ERROR_NOT_FOUND:
            return None
        raise
    number = nvml.nvmlDeviceGetGpuInstanceId(mig)
    return mig, number, call(nvml.nvmlDeviceGetName, mig), call(nvml.nvmlDeviceGetUUID, mig)
