"""Applies `exclude` entries that name a UUID known only to the vendor's library, which a scan cannot do."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from agent.configuration.schema import Config
from agent.persistence.memory import Memory
from agent.state import Sample
from probes.facts import Device, HostFacts, VendorFacts
from probes.pci import PciAddress


def excludes_by_uuid(config: Config, vendor: str) -> bool:
    return any(PciAddress.parse(name) is None for name in config.vendor(vendor).exclude)


def with_exclusions(
    facts: HostFacts, config: Config, memory: Memory, samples: Mapping[str, Sample]
) -> HostFacts:
    """Marks those cards as excluded. An excluded card is no longer sampled, so its stored UUID is used."""

    def library_uuid(device: Device) -> str:
        address, sample = str(device.address), samples.get(device.vendor)
        if sample and address in sample.devices and (uuid := sample.devices[address].traits.get("uuid")):
            return uuid
        card = memory.cards.get(address)
        return card.traits.get("uuid", "") if card and card.vendor == device.vendor else ""

    def marked(vendor: VendorFacts) -> VendorFacts:
        if not excludes_by_uuid(config, vendor.name):
            return vendor
        names = set(config.vendor(vendor.name).exclude)
        devices = (
            # Until the identity is final the driver may still name the card, so the library keeps opening it.
            replace(d, excluded=True)
            if d.identity.final and not d.identity.uuid and library_uuid(d).lower() in names
            else d
            for d in vendor.devices
        )
        return replace(vendor, devices=tuple(devices))

    return replace(facts, vendors=tuple(map(marked, facts.vendors)))
