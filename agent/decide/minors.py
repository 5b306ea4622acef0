"""The minor numbers of a card's device nodes, where the vendor's library knows them better than sysfs."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from agent.configuration.schema import Config
from agent.persistence.memory import Memory
from agent.state import Sample
from probes.attributes import minors_in
from probes.card_nodes import nodes_in
from probes.facts import Device, HostFacts, Unit, VendorFacts
from probes.nodes import DeviceNode

NUMBERED_FOR = "numberedFor"  # the trait that records for which driver binding `minor` was read


def binding_of(device: Device, memory: Memory) -> str:
    return f"{memory.boot.id}/{device.function.binding}"


def with_minors(facts: HostFacts, config: Config, memory: Memory, samples: Mapping[str, Sample]) -> HostFacts:
    """Applies the library's minors. They survive a restart of the agent, but not a rebind of the driver."""

    def from_library(device: Device) -> tuple[int, ...]:
        address, sample = str(device.address), samples.get(device.vendor)
        if not device.function.driver or config.vendor(device.vendor).nodes_of(device.address) is not None:
            return ()
        if sample and address in sample.devices and "minor" in (traits := sample.devices[address].traits):
            return minors_in(traits["minor"])
        known = memory.cards[address].traits if address in memory.cards else {}
        return minors_in(known.get("minor")) if known.get(NUMBERED_FOR) == binding_of(device, memory) else ()

    def numbered(vendor: VendorFacts) -> VendorFacts:
        if "minor" not in vendor.profile.attributes:
            return vendor
        return replace(vendor, devices=tuple(_renumbered(vendor, d, from_library(d)) for d in vendor.devices))

    return replace(facts, vendors=tuple(map(numbered, facts.vendors)))


def _renumbered(vendor: VendorFacts, device: Device, minors: tuple[int, ...]) -> Device:
    if not minors or list(minors) == device.minors:
        return device
    listed = [node for node in vendor.profile.nodes.per_device if "{minor}" in node.path and not node.sysfs]

    def nodes_of(minor: int) -> tuple[DeviceNode, ...]:
        absent = (DeviceNode(n.path.replace("{minor}", str(minor)), n.required, False) for n in listed)
        return vendor.numbered_nodes.get(minor, tuple(absent))

    replaced = {node.path for minor in device.minors for node in nodes_of(minor)} | {n.path for n in listed}
    rest = tuple(node for node in device.nodes if node.path not in replaced)
    units = tuple(Unit((*nodes_of(minor), *rest), minor) for minor in minors)
    return replace(
        device,
        identity=replace(device.identity, minor=minors[0]),
        attributes={**device.attributes, "minor": " ".join(map(str, minors))},
        nodes=nodes_in(units),
        units=units if len(units) > 1 else (),
    )
