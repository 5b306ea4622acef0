"""What each card supports of GPUDirect RDMA, whatever the PCIe path. Does no I/O."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

from probes.facts import Device, HostFacts, VendorFacts
from probes.globs import matches
from probes.profile import Limit, LimitEffect
from probes.topology import Pair, Topology


def has_route(vendor: VendorFacts) -> bool:
    """Whether the vendor's profile has peer memory, built in or as a module."""
    return vendor.profile.peermem.builtin or bool(vendor.profile.peermem.modules)


def uses_peer_api(nics: VendorFacts) -> bool:
    return nics.profile.gpudirect.own_route is None


def peer_route(
    facts: HostFacts, vendor: VendorFacts, nic: Device | None = None
) -> Literal["peermem", "builtin"] | None:
    """How `nic`, or else a typical NIC, now reaches the vendor's card memory by address, if it can."""
    if nic and (own := facts.profile_of(nic).gpudirect.own_route):
        proofs = own.accelerators.get(vendor.profile.pci.vendor, ())
        return "builtin" if matches(nic.attributes.get(own.attribute, ""), proofs) else None
    if any(module.loaded for module in vendor.peer_modules):
        return "peermem"
    return "builtin" if has_builtin_client(facts, vendor) else None


def has_builtin_client(facts: HostFacts, vendor: VendorFacts) -> bool | None:
    """Whether the driver's built-in peer memory works. None if that depends on unknown kernel symbols."""
    peermem, seen = vendor.profile.peermem, vendor.driver.peer_client
    if not peermem.builtin or seen is not None:
        return bool(peermem.builtin and seen)
    return facts.peer_api if peermem.needs_api else True


def limit_of(facts: HostFacts, effect: LimitEffect, *cards: Device) -> Limit | None:
    """The first GPUDirect limit with this effect that applies to one of the cards."""
    rules = ((card, facts.profile_of(card).gpudirect.limits) for card in cards)
    found = (
        limit for card, limits in rules for limit in limits if limit.effect == effect and card.fits(limit)
    )
    return next(found, None)


def counts_on_gpudirect(facts: HostFacts, pair: Pair) -> bool:
    """Whether the pair is expected to do GPUDirect: both cards can, and a job would use this NIC."""
    return not (pair.nearer or any(limit_of(facts, each, *pair.cards) for each in ("none", "unknown")))


def needs_peer_memory(facts: HostFacts, vendor: VendorFacts, topology: Topology) -> bool:
    return any(_counting_on_peer_api(facts, vendor, topology))


def can_use_dmabuf(facts: HostFacts, vendor: VendorFacts, pair: Pair) -> bool:
    return vendor.driver.dmabuf and not limit_of(facts, "no-dmabuf", *pair.cards)


def dmabuf_suffices(facts: HostFacts, vendor: VendorFacts, topology: Topology) -> bool:
    """Whether DMA-BUF serves every pair of this vendor's that would need the peer-memory module."""
    pairs = _counting_on_peer_api(facts, vendor, topology)
    return vendor.driver.dmabuf and all(can_use_dmabuf(facts, vendor, pair) for pair in pairs)


def _counting_on_peer_api(facts: HostFacts, vendor: VendorFacts, topology: Topology) -> Iterator[Pair]:
    own = (pair for pair in topology.pairs if pair.accelerator.device.vendor == vendor.name)
    return (p for p in own if counts_on_gpudirect(facts, p) and uses_peer_api(facts.vendor_of(p.nic.device)))
