"""`exclude` by a UUID that only the vendor's library knows, so that a scan cannot apply it."""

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
    """An excluded card is not sampled again, so from then on its UUID is the remembered one."""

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
            # While its driver may yet name the card, the library has to go on opening it.
            replace(d, excluded=True)
            if d.identity.final and not d.identity.uuid and library_uuid(d).lower() in names
            else d
            for d in vendor.devices
        )
        return replace(vendor, devices=tuple(devices))

    return replace(facts, vendors=tuple(map(marked, facts.vendors)))
