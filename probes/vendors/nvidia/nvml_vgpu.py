"""Whether a GPU is a vGPU, and which driver its hypervisor runs."""

from __future__ import annotations

from collections.abc import Iterator

import pynvml as nvml

from probes.vendors.nvidia.nvml_calls import Gpu

PCI_DEVICES = "/sys/bus/pci/devices"

_GUEST = 2  # NVML_GPU_VIRTUALIZATION_MODE_VGPU
_CONFIG_BYTES = 256
_STATUS, _HAS_CAPABILITIES, _FIRST_CAPABILITY = 0x06, 0x10, 0x34
_VENDOR_SPECIFIC = 0x09
_HOST_DRIVER = 0  # the record with the host driver's version and branch, of ten bytes each


def read_vgpu(gpu: Gpu) -> None:
    mode = gpu.ask(nvml.nvmlDeviceGetVirtualizationMode)
    if "nvmlDeviceGetVirtualizationMode" in gpu.readings.failures:
        return
    gpu.readings.traits["vgpu"] = "true" if mode == _GUEST else "false"
    # NVML does not tell a guest of the host's driver. The hypervisor puts it in the configuration space.
    if mode == _GUEST and (pci := gpu.ask(nvml.nvmlDeviceGetPciInfo)):
        path = f"{PCI_DEVICES}/{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0/config"
        try:
            with open(path, "rb", buffering=0) as file:
                version, branch = host_driver(file.read(_CONFIG_BYTES))
        except OSError as error:
            gpu.readings.note_failure(path, error.strerror or str(error), health=False)
        else:
            gpu.readings.traits |= {"vgpuHostVersion": version, "vgpuHostBranch": branch}


def host_driver(config: bytes) -> tuple[str, str]:
    """The hypervisor driver's version and branch, or empty strings. Only root can read enough of `config`."""
    for capability in _vendor_capabilities(config):
        records = capability[5:] if capability[3:5] == b"VF" else b""
        while len(records) >= 22 and records[0] != _HOST_DRIVER and records[1]:
            records = records[records[1] :]  # each begins with its kind and its length
        if len(records) >= 22 and records[0] == _HOST_DRIVER:
            return _text(records[2:12]), _text(records[12:22])
    return "", ""


def _vendor_capabilities(config: bytes) -> Iterator[bytes]:
    listed = len(config) > _FIRST_CAPABILITY and config[_STATUS] & _HAS_CAPABILITIES
    offset, seen = config[_FIRST_CAPABILITY] if listed else 0, set()
    while 0 < offset <= len(config) - 3 and offset not in seen:
        seen.add(offset)
        kind, following, length = config[offset : offset + 3]
        if kind == _VENDOR_SPECIFIC:
            yield config[offset : offset + length]
        offset = following


def _text(field: bytes) -> str:
    return field.strip(b"\0").decode("ascii", errors="ignore")
