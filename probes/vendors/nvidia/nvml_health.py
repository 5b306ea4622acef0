"""What NVML says of a GPU's health: the recovery that it needs, its memory, its clocks and its fabric."""

from __future__ import annotations

import ctypes
import struct
from typing import Any

import pynvml as nvml

from probes.vendors.nvidia.nvml_calls import Gpu

_RECOVERY_FIELD = 230
_RECOVERY_ACTIONS = {
    1: ("reset-required", "reset the GPU"),
    2: ("node-reboot-required", "reboot the node"),
    3: ("drain-required", "drain peer-to-peer traffic"),
    4: ("reset-required", "drain and reset the GPU"),
    5: ("imex-recovery", "recover the IMEX domain"),
    6: ("reset-required", "reset the GPU's PCIe bus"),
    7: ("node-reboot-required", "reboot the system"),
}

_HARDWARE_SLOWDOWN, _SOFTWARE_THERMAL, _HARDWARE_THERMAL, _POWER_BRAKE = 0x8, 0x20, 0x40, 0x80

_FABRIC_CALLS = ("nvmlDeviceGetGpuFabricInfoV", "nvmlDeviceGetGpuFabricInfo")
_NOT_STARTED, _IN_PROGRESS, _COMPLETED = 1, 2, 3
# By where each starts in the fabric's health mask. Of its two bits, 0 is unknown, 1 true and 2 false.
_FABRIC_CONDITIONS = {
    0: "its bandwidth is degraded",
    2: "a route is being recovered",
    4: "a route is unhealthy",
    6: "it is recovering from an access timeout",
}
_MISCONFIGURATION_SHIFT = 8  # four bits, of which 0 is unknown and 1 none
_MISCONFIGURATIONS = {
    2: "wrong system GUID",
    3: "wrong chassis serial number",
    4: "no partition",
    5: "too few NVLinks",
    6: "incompatible GPU firmware",
    7: "invalid location",
    8: "invalid GPU state",
}
_FABRIC_SUMMARIES = {2: "it is unhealthy", 3: "its capacity is limited"}


class _FabricV1(ctypes.Structure):
    _fields_ = (
        ("cluster", ctypes.c_uint8 * 16),
        ("status", ctypes.c_uint),
        ("clique", ctypes.c_uint),
        ("state", ctypes.c_uint8),
    )


class _FabricV2(ctypes.Structure):
    _fields_ = (("version", ctypes.c_uint), *_FabricV1._fields_, ("mask", ctypes.c_uint))


class _FabricV3(ctypes.Structure):
    _fields_ = (*_FabricV2._fields_, ("summary", ctypes.c_uint8))


def check(gpu: Gpu) -> None:
    for part in (_check_recovery, _check_memory, _check_clocks, _check_fabric):
        part(gpu)


def _check_recovery(gpu: Gpu) -> None:
    action = gpu.field(_RECOVERY_FIELD, health=True)
    if action in _RECOVERY_ACTIONS:
        code, words = _RECOVERY_ACTIONS[action]
        gpu.readings.faults[code] = f"NVML's recovery action is to {words}"
    elif action:
        gpu.readings.note_failure(
            f"field {_RECOVERY_FIELD}", f"unknown recovery action {action}", health=True
        )


def _check_memory(gpu: Gpu) -> None:
    values, faults = gpu.readings.values, gpu.readings.faults
    kind = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
    if (errors := gpu.ask(nvml.nvmlDeviceGetTotalEccErrors, *kind, health=True)) is not None:
        values["ecc_uncorrected"] = errors
    if rows := gpu.ask(nvml.nvmlDeviceGetRemappedRows, health=True):
        correctable, uncorrectable, pending, failed = rows
        values |= {
            "rows_correctable": correctable,
            "rows_uncorrectable": uncorrectable,
            "row_remap_failed": failed,
        }
        if pending:
            faults["row-remap-pending"] = "NVML says that a memory row will be remapped at the next reset"
        if failed:
            faults["row-remap-failed"] = "NVML says that a memory row could not be remapped"
    if gpu.ask(nvml.nvmlDeviceGetRetiredPagesPendingStatus, health=True):  # before Ampere
        faults["page-retirement-pending"] = "NVML says that a memory page is waiting to be retired"


def _check_clocks(gpu: Gpu) -> None:
    faults, reasons = gpu.readings.faults, ctypes.c_uint64()
    for name in ("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons"):
        if gpu.fill(name, reasons, health=True) is not None:
            break
    else:
        return
    if reasons.value & (_SOFTWARE_THERMAL | _HARDWARE_THERMAL):
        faults["thermal-slowdown"] = "NVML says that it is slowed down by heat"
    if reasons.value & _POWER_BRAKE:
        faults["power-brake"] = "NVML says that the power brake slows it down"
    # The hardware sets this bit for heat and for the brake too.
    if reasons.value & _HARDWARE_SLOWDOWN and not reasons.value & (_HARDWARE_THERMAL | _POWER_BRAKE):
        faults["hardware-slowdown"] = "NVML says that its hardware has lowered the clocks by half or more"


def _check_fabric(gpu: Gpu) -> None:
    fabric = _fabric(gpu)
    if fabric is not None or gpu.readings.failures.keys().isdisjoint(_FABRIC_CALLS):
        gpu.readings.traits["clique"] = _clique(fabric)
    if fabric is None or fabric.state not in (_NOT_STARTED, _IN_PROGRESS, _COMPLETED):
        return
    gpu.readings.traits["fabric"] = "joined" if fabric.state == _COMPLETED else "pending"
    # The other fields mean nothing until the GPU has registered.
    if fabric.state == _COMPLETED and (troubles := _fabric_troubles(fabric)):
        gpu.readings.faults["fabric-unhealthy"] = f"NVML says of its NVLink fabric: {', '.join(troubles)}"


def _fabric(gpu: Gpu) -> Any:
    for version, kind in ((3, _FabricV3), (2, _FabricV2)):
        blank = kind(version=version << 24 | ctypes.sizeof(kind))
        if fabric := gpu.fill("nvmlDeviceGetGpuFabricInfoV", blank, health=True, probing=True):
            return fabric
    return gpu.fill("nvmlDeviceGetGpuFabricInfo", _FabricV1(), health=True)


def _clique(fabric: Any) -> str:
    """`<cluster UUID>.<clique id>`, or empty. A fabric inside one host has a UUID of zeros."""
    if fabric is None or fabric.state != _COMPLETED or fabric.status or not any(fabric.cluster):
        return ""
    groups = struct.unpack("4s2s2s2s6s", bytes(fabric.cluster))
    return f"{'-'.join(group.hex() for group in groups)}.{fabric.clique}"


def _fabric_troubles(fabric: ctypes.Structure) -> list[str]:
    if fabric.status:
        return [f"registering failed with {nvml.NVMLError(fabric.status)} ({fabric.status})"]
    mask, summary = getattr(fabric, "mask", 0), getattr(fabric, "summary", 0)
    troubles = [words for shift, words in _FABRIC_CONDITIONS.items() if mask >> shift & 0x3 == 1]
    if (mistake := mask >> _MISCONFIGURATION_SHIFT & 0xF) > 1:
        troubles.append(f"it is misconfigured ({_MISCONFIGURATIONS.get(mistake, mistake)})")
    if not troubles and summary in _FABRIC_SUMMARIES:
        troubles.append(_FABRIC_SUMMARIES[summary])
    return troubles
