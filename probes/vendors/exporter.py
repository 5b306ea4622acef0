"""How a vendor's own Prometheus exporter names, scales and labels the readings."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from probes.pci import PciAddress
from probes.readings import Instance

PERCENT, MHZ = 0.01, 1e6


class Field(Struct, frozen=True):
    vendor: str
    reading: str
    unit: float = 1  # of the exporter, in our base units
    fault: str = ""  # the value N stands for the fault `<fault>-N`

    def value(self, values: Mapping[str, float]) -> float | None:
        return round(values[self.reading] / self.unit, 6) if self.reading in values else None


def fields(prefix: str, vendor: str, **names: str | tuple[str, float]) -> dict[str, Field]:
    return {
        prefix + name: Field(vendor, each) if isinstance(each, str) else Field(vendor, *each)
        for name, each in names.items()
    }


class Exported(Struct, frozen=True):
    """The input for an exporter's labels: one card, or one of its instances."""

    address: PciAddress
    position: int  # among its vendor's devices
    traits: Mapping[str, str]
    node: str
    owner: tuple[str, str, str]  # namespace, pod, container
    instance: Instance | None = None


class Exporter(Struct, frozen=True, kw_only=True):
    labels: Callable[[Exported], dict[str, str | None]]
    names: Mapping[str, Field] = {}  # served under `metrics.vendorNames`
    # Computes extra readings from the active faults, each given as its time and code.
    fault_values: Callable[[Sequence[tuple[float, str]]], dict[str, float]] | None = None
    per_instance: bool = False  # a card that has instances gets a series for each, and none of its own
    instance_in_log: re.Pattern[str] | None = None  # finds an instance's number in the line of a fault


def dcgm_style_labels(card: Exported, index_label: str, device_prefix: str = "") -> dict[str, str | None]:
    """dcgm-exporter's labels, which several other vendors' exporters have adopted."""
    traits, address = card.traits, card.address
    return {
        index_label: traits.get("index"),
        "UUID": traits.get("uuid"),
        "pci_bus_id": f"{address.domain:08X}:{address.bus:02X}:{address.device:02X}.{address.function}",
        "device": device_prefix + traits["index"] if device_prefix and "index" in traits else None,
        "modelName": traits.get("product"),
        "Hostname": card.node,
        "hostname": card.node,  # as dcgm-exporter has spelt it since May 2026
        **dict(zip(("namespace", "pod", "container"), card.owner, strict=True)),
    }
