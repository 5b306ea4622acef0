"""A GPU's MIG devices, under the names that NVIDIA's device plugin gives their profiles."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import pynvml as nvml

from probes.readings import MIB, WHOLE
from probes.vendors.nvidia.mig_names import ENDINGS, device_name, profile_name
from probes.vendors.nvidia.nvml_calls import Gpu, call

# By GPU Feature Discovery's name, the field of nvmlDeviceAttributes_t.
_ATTRIBUTES = {
    "memory": "memorySizeMB",
    "multiprocessors": "multiprocessorCount",
    "slices.gi": "gpuInstanceSliceCount",
    "slices.ci": "computeInstanceSliceCount",
    "engines.copy": "sharedCopyEngineCount",
    "engines.decoder": "sharedDecoderCount",
    "engines.encoder": "sharedEncoderCount",
    "engines.jpeg": "sharedJpegCount",
    "engines.ofa": "sharedOfaCount",
}
_NO_SUCH_PROFILE = (nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_INVALID_ARGUMENT)
_NEVER_ANSWERED = (
    nvml.NVML_ERROR_NO_PERMISSION,
    nvml.NVML_ERROR_NOT_SUPPORTED,
    nvml.NVML_ERROR_FUNCTION_NOT_FOUND,
)


def read_partitions(gpu: Gpu) -> None:
    """Adds the MIG traits. An incomplete list is left out, so that the ids already published stay."""
    modes = gpu.ask(nvml.nvmlDeviceGetMigMode)
    if "nvmlDeviceGetMigMode" not in gpu.readings.failures:
        gpu.readings.traits["migCapable"] = "true" if modes else "false"
    if modes and modes[0] != nvml.NVML_DEVICE_MIG_ENABLE:
        gpu.readings.traits["partitions"] = WHOLE
    elif modes and (slots := gpu.ask(nvml.nvmlDeviceGetMaxMigDeviceCount)) is not None:
        gpu.readings.traits |= gpu.attempt("MIG devices", _partitions, gpu.handle, slots) or {}


def _partitions(card: object, slots: int) -> dict[str, str]:
    listed, traits = [], dict[str, str]()
    profile_id = cache(partial(_profile_id, card))  # the same for all of the card's devices
    for mig in filter(None, (_in_slot(card, index) for index in range(slots))):
        instance, attributes = nvml.nvmlDeviceGetGpuInstanceId(mig), None
        try:
            attributes = nvml.nvmlDeviceGetAttributes(mig)
            shape = _shape(card, instance, attributes, profile_id)
        except nvml.NVMLError as error:
            if error.value not in _NEVER_ANSWERED:  # a transient failure must not rename a resource
                raise
            shape = call(nvml.nvmlDeviceGetName, mig).rpartition("MIG ")[2]  # "NVIDIA A30 MIG 1g.6gb"
        name = f"gi{instance}/ci{nvml.nvmlDeviceGetComputeInstanceId(mig)}"
        listed.append(f"{name},{shape},{call(nvml.nvmlDeviceGetUUID, mig)}")
        for attribute, field in _ATTRIBUTES.items() if attributes else ():
            traits.setdefault(f"partition.{shape}.{attribute}", str(getattr(attributes, field)))
    return {"partitions": " ".join(listed), **traits}


def _in_slot(card: object, index: int) -> Any:
    try:
        return nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index)
    except nvml.NVMLError as error:
        if error.value == nvml.NVML_ERROR_NOT_FOUND:
            return None
        raise


def _shape(card: object, instance: int, attributes: Any, profile_id: Callable[[int], int | None]) -> str:
    wanted = nvml.nvmlGpuInstanceGetInfo(nvml.nvmlDeviceGetGpuInstanceById(card, instance)).profileId
    profile = next((number for number in ENDINGS if profile_id(number) == wanted), None)
    memory = attributes.memorySizeMB * MIB, _total_memory(card)
    name = profile_name(profile, attributes.gpuInstanceSliceCount, *memory)
    return device_name(name, attributes.computeInstanceSliceCount)


def _profile_id(card: object, number: int) -> int | None:
    try:
        return int(nvml.nvmlDeviceGetGpuInstanceProfileInfo(card, number, version=1).id)
    except nvml.NVMLError as error:
        if error.value in _NO_SUCH_PROFILE:
            return None
        raise


def _total_memory(card: object) -> int:
    try:
        return int(nvml.nvmlDeviceGetMemoryInfo(card, nvml.nvmlMemory_v2).total)
    except nvml.NVMLError_FunctionNotFound:  # before driver 510
        return int(nvml.nvmlDeviceGetMemoryInfo(card).total)
