"""The names, units and labels of the vendors' own exporters, for the dashboards that were built on them."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from agent.metrics.counter_fields import counter_fields
from agent.persistence.memory import Fault
from probes.vendors import module_of, packages, shipped
from probes.vendors.exporter import Exported, Exporter, Field

if TYPE_CHECKING:
    from agent.metrics.readings import Measured


@cache
def exporter_of(vendor: str) -> Exporter | None:
    """The vendor's exporter. For an installed package, this and its functions may raise PackageError."""
    if (folder := packages().folders.get(vendor)) and "exporter.py" in folder.files:
        from probes.vendors.guards import exporter_in

        return exporter_in(vendor, f"{folder.module}.exporter")
    module = module_of(vendor, "exporter")
    return module.EXPORTER if module else None


def __getattr__(name: str) -> Any:
    """The tables of all shipped vendors. The agent itself imports only a present vendor's exporter."""
    if name in ("FIELDS", "LABEL_FIELDS", "LEGACY_FIELDS"):
        return getattr(counter_fields(), name.lower())
    if name not in ("VENDOR_NAMES", "LABELS"):
        raise AttributeError(name)
    exporters = {vendor: each for vendor in shipped() if (each := exporter_of(vendor))}
    if name == "LABELS":
        return {vendor: partial(labels_of, exporter) for vendor, exporter in exporters.items()}
    names: dict[str, Field] = {key: f for each in exporters.values() for key, f in each.names.items()}
    return names


def values_of(device: Measured, faults: Mapping[str, Fault]) -> dict[str, float]:
    """The readings, and what the exporters derive from them."""
    values = dict(device.values)
    if values.get("memory_total") and "memory_used" in values:
        values["memory_share"] = values["memory_used"] / values["memory_total"]
        values["memory_left"] = values["memory_total"] - values["memory_used"]
    active = [(fault.at, code) for code, fault in faults.items() if fault.active]
    if (exporter := exporter_of(device.vendor.name)) and exporter.fault_values:
        values |= exporter.fault_values(active)
    if device.state.healthy is not None:
        values["healthy"] = device.state.healthy
    if device.owner[1]:
        values["held"] = 1
    return values


def traits_of(device: Measured) -> dict[str, str]:
    card = device.state.device
    known = {"driver": device.vendor.driver_version, "product": card.model, "uuid": card.identity.uuid}
    return {name: value for name, value in known.items() if value} | device.readings.traits


def labels_of(exporter: Exporter, device: Measured, node: str) -> dict[str, str | None]:
    address, position = device.state.device.address, device.vendor.devices.index(device.state)
    return exporter.labels(
        Exported(address, position, traits_of(device), node, device.owner, device.instance)
    )
