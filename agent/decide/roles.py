"""Corrects the roles that a scan guessed (display, VM network port) from memory and the configuration."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec.structs import replace

from agent.configuration.schema import Config
from agent.decide.offers import is_model, model_of
from agent.persistence.memory import Card, Memory
from probes.display import is_taken
from probes.facts import Device, HostFacts, VendorFacts
from probes.profile import Role
from probes.vm_ports import may_be_vm_port

_ROLE = "role"
REMEMBERED_ROLES: tuple[Role, ...] = ("display", "vm-network")


def uncounted_card(device: Device) -> Card:
    """The record of a display card or VM network port. It has no id, so is never offered or found missing."""
    return Card(device.vendor, traits={_ROLE: device.role})


def remembered_role(card: Card | None) -> str | None:
    """The stored role of a display card or VM network port, or None for any other card."""
    return card.traits.get(_ROLE) if card else None


def with_roles(facts: HostFacts, config: Config, memory: Memory) -> HostFacts:
    def settled(vendor: VendorFacts) -> VendorFacts:
        roles = [_role(vendor, device, config, memory) for device in vendor.devices]
        if roles == [device.role for device in vendor.devices]:
            return vendor
        devices = (replace(device, role=role) for device, role in zip(vendor.devices, roles, strict=True))
        return replace(vendor, devices=tuple(devices))

    return replace(facts, vendors=tuple(map(settled, facts.vendors)))


def _role(vendor: VendorFacts, device: Device, config: Config, memory: Memory) -> Role:
    card, wanted = memory.cards.get(str(device.address)), config.vendor(vendor.name)
    before = None if wanted.includes(device.function) else remembered_role(card)
    # While it is hot-plugged or removed, a VM's port has no interface to recognise it by.
    in_transit = (
        before == "vm-network" and not device.interfaces and may_be_vm_port(vendor.profile, device.function)
    )
    if device.role == "vm-network" or in_transit:
        pools = (pool.selectors for pool in config.rdma.pools)
        named = any(each.single_out(device) and each.select(device) for each in pools)
        return "nic" if named else "vm-network"
    globs = (each for each in wanted.resource_by_model if each.strip("*"))
    if device.role in ("display", "accelerator") and any(is_model(model_of(card, device), g) for g in globs):
        return "accelerator"
    if device.role == "display" and card and card.id and not is_taken(vendor.profile, device):
        return "accelerator"  # it has been offered to pods, so losing its driver is a fault
    if before == "display" and device.role == "accelerator":
        # Keep a display card from being promoted just because the accelerators have fallen off the bus.
        present = {str(each.address) for each in vendor.devices}
        absent = (each for address, each in memory.cards.items() if address not in present)
        if any(each.vendor == vendor.name and each.id for each in absent):
            return "display"
    return device.role


def vendors_away(facts: HostFacts, memory: Memory, missed: Iterable[str]) -> list[str]:
    """The vendors whose only PCI function here is a VM network port that the hypervisor has removed."""
    ports = {card.vendor for card in memory.cards.values() if remembered_role(card) == "vm-network"}
    return sorted(ports - {*missed, *(vendor.name for vendor in facts.vendors)}) if facts.bus_readable else []
