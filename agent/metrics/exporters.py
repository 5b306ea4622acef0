"""The names, units and labels of the vendors' own exporters, for the dashboards that were built on them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from msgspec import Struct

from agent.memory import Fault
from probes.readings import MIB

if TYPE_CHECKING:
    from agent.metrics.readings import Measured


class Field(Struct, frozen=True):
    vendor: str
    reading: str
    unit: float = 1  # of the exporter, in our base units

    def value(self, values: Mapping[str, float]) -> float | None:
        return round(values[self.reading] / self.unit, 6) if self.reading in values else None


def _fields(prefix: str, vendor: str, **fields: str | tuple[str, float]) -> dict[str, Field]:
    return {
        prefix + name: Field(vendor, each) if isinstance(each, str) else Field(vendor, *each)
        for name, each in fields.items()
    }


_PERCENT, _MHZ = 0.01, 1e6

FIELDS = _fields(
    "DCGM_FI_DEV_",
    "nvidia",
    SM_CLOCK=("clock", _MHZ),
    MEM_CLOCK=("memory_clock", _MHZ),
    GPU_TEMP="temperature",
    MEMORY_TEMP="memory_temperature",
    POWER_USAGE="power",
    ENFORCED_POWER_LIMIT="power_limit",
    TOTAL_ENERGY_CONSUMPTION=("energy", 1e-3),
    PCIE_REPLAY_COUNTER="pcie_replays",
    GPU_UTIL=("utilization", _PERCENT),
    MEM_COPY_UTIL=("memory_utilization", _PERCENT),
    ENC_UTIL=("encoder_utilization", _PERCENT),
    DEC_UTIL=("decoder_utilization", _PERCENT),
    XID_ERRORS="last_xid",
    FB_TOTAL=("memory_total", MIB),
    FB_FREE=("memory_free", MIB),
    FB_USED=("memory_used", MIB),
    FB_RESERVED=("memory_reserved", MIB),
    ECC_SBE_VOL_TOTAL="ecc_corrected",
    ECC_DBE_VOL_TOTAL="ecc_uncorrected",
    CORRECTABLE_REMAPPED_ROWS="rows_correctable",
    UNCORRECTABLE_REMAPPED_ROWS="rows_uncorrectable",
    ROW_REMAP_FAILURE="row_remap_failed",
) | _fields("DCSM_FI_DEV_", "moffett", SPU_TEMP="temperature", POWER_USAGE="power")

# Field -> its vendor, and the trait that it shows.
LABEL_FIELDS = {
    "DCGM_FI_DRIVER_VERSION": ("nvidia", "driver"),
    "DCGM_FI_DEV_SERIAL": ("nvidia", "serial"),
    "DCGM_FI_DEV_NAME": ("nvidia", "product"),
    "DCSM_FI_DRIVER_VERSION": ("moffett", "driver"),
    "DCSM_FI_DEV_SERIAL": ("moffett", "serial"),
}

VENDOR_NAMES = _fields(
    "mlu_",
    "cambricon",
    temperature="board_temperature",
    chip_temperature="temperature",
    memory_temperature="memory_temperature",
    power_usage="power",
    utilization=("utilization", _PERCENT),
    memory_total="memory_total",
    memory_used="memory_used",
    memory_utilization=("memory_share", _PERCENT),
    health="healthy",
    ecc_corrected_error_total="ecc_corrected",
    ecc_uncorrected_error_total="ecc_uncorrected",
    container="held",
) | _fields(
    "dcu_",
    "hygon",
    temp="temperature",
    power_usage="power",
    powercap="power_limit",
    sclk=("clock", _MHZ),
    utilizationrate=("utilization", _PERCENT),
    usedmemory_bytes="memory_used",
    memorycap_bytes="memory_total",
    memory_remaining="memory_left",
)


def values_of(device: Measured, faults: Mapping[str, Fault]) -> dict[str, float]:
    """The readings, and what the exporters derive from them."""
    values = dict(device.readings.values)
    if values.get("memory_total") and "memory_used" in values:
        values["memory_share"] = values["memory_used"] / values["memory_total"]
        values["memory_left"] = values["memory_total"] - values["memory_used"]
    xids = [
        (fault.at, int(code[4:]))
        for code, fault in faults.items()
        if code.startswith("xid-") and code[4:].isdecimal() and fault.active
    ]
    values["last_xid"] = max(xids, default=(0, 0))[1]  # dcgm-exporter's way to say that there was none
    if device.state.healthy is not None:
        values["healthy"] = device.state.healthy
    if device.owner[1]:
        values["held"] = 1
    return values


def traits_of(device: Measured) -> dict[str, str]:
    card = device.state.device
    known = {"driver": device.vendor.driver_version, "product": card.model, "uuid": card.identity.uuid}
    return {name: value for name, value in known.items() if value} | device.readings.traits


def _gpu_labels(device: Measured, node: str, index_label: str = "gpu") -> dict[str, str | None]:
    traits, address = traits_of(device), device.state.device.address
    return {
        index_label: traits.get("index"),
        "UUID": traits.get("uuid"),
        "pci_bus_id": f"{address.domain:08X}:{address.bus:02X}:{address.device:02X}.{address.function}",
        "device": f"nvidia{traits['index']}" if index_label == "gpu" and "index" in traits else None,
        "modelName": traits.get("product"),
        "Hostname": node,
        "hostname": node,  # as dcgm-exporter has spelt it since May 2026
        **dict(zip(("namespace", "pod", "container"), device.owner, strict=True)),
    }


def _mlu_labels(device: Measured, node: str) -> dict[str, str | None]:
    traits = traits_of(device)
    return {
        "mlu": traits.get("index"),
        "model": traits.get("product"),
        "type": traits.get("product", "").partition("-")[0].lower(),
        "uuid": traits.get("uuid"),
        "sn": traits.get("serial"),
        "driver": f"v{traits['driver']}" if "driver" in traits else None,
        "mcu": traits.get("firmware"),
        "node": node,
        **dict(zip(("namespace", "pod", "container"), device.owner, strict=True)),
    }


def _dcu_labels(device: Measured, node: str) -> dict[str, str | None]:
    traits = traits_of(device)
    return {
        "device_id": traits.get("serial"),
        "minor_number": str(device.vendor.devices.index(device.state)),
        "name": traits.get("product"),
        "node": node,
        "pcieBus_number": str(device.state.device.address),
        **dict(zip(("dcu_pod_namespace", "dcu_pod_name", "container"), device.owner, strict=True)),
    }


LABELS: Mapping[str, Callable[[Measured, str], dict[str, str | None]]] = {
    "nvidia": _gpu_labels,
    "moffett": lambda device, node: _gpu_labels(device, node, "spu"),
    "cambricon": _mlu_labels,
    "hygon": _dcu_labels,
}
