"""What each card can do of GPUDirect RDMA, whatever the path. Pure."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

from probes.facts import Device, HostFacts, VendorFacts
from probes.globs import matches
from probes.profile import Limit, LimitEffect
from probes.topology import Pair, Topology


def has_route(vendor: VendorFacts) -> bool:
    """Some way to do it is known for the vendor."""
    return vendor.profile.peermem.builtin or bool(vendor.profile.peermem.modules)


def uses_peer_api(nics: VendorFacts) -> bool:
    return nics.profile.gpudirect.own_route is None


def peer_route(
    facts: HostFacts, vendor: VendorFacts, nic: Device | None = None
) -> Literal["peermem", "builtin"] | None:
    """How a NIC finds the memory of the vendor's cards by address now, if it does. Without one: most do."""
    if nic and (own := facts.profile_of(nic).gpudirect.own_route):
        proofs = own.accelerators.get(vendor.profile.pci.vendor, ())
        return "builtin" if matches(nic.attributes.get(own.attribute, ""), proofs) else None
    if any(module.loaded for module in vendor.peer_modules):
        return "peermem"
    return "builtin" if has_builtin_client(facts, vendor) else None


def has_builtin_client(facts: HostFacts, vendor: VendorFacts) -> bool | None:
    """None: it depends on the RDMA stack's symbols, which are not known."""
    peermem, seen = vendor.profile.peermem, vendor.driver.peer_client
    if not peermem.builtin or seen is not None:
        return bool(peermem.builtin and seen)
    return facts.peer_api if peermem.needs_api else True


def limit_of(facts: HostFacts, effect: LimitEffect, *cards: Device) -> Limit | None:
    """The first that holds for one of these cards."""
    rules = ((card, facts.profile_of(card).gpudirect.limits) for card in cards)
    found = (
        limit for card, limits in rules for limit in limits if limit.effect == effect and card.fits(limit)
    )
    return next(found, None)


def counts_on_gpudirect(facts: HostFacts, pair: Pair) -> bool:
    """Both cards can do it, and a job would use this NIC. For any other pair nothing is demanded."""
    return not (pair.nearer or any(limit_of(facts, each, *pair.cards) for each in ("none", "unknown")))


def needs_peer_memory(facts: HostFacts, vendor: VendorFacts, topology: Topology) -> bool:
    return any(_counting_on_peer_api(facts, vendor, topology))


def can_use_dmabuf(facts: HostFacts, vendor: VendorFacts, pair: Pair) -> bool:
    return vendor.driver.dmabuf and not limit_of(facts, "no-dmabuf", *pair.cards)


def dmabuf_suffices(facts: HostFacts, vendor: VendorFacts, topology: Topology) -> bool:
    """No pair of this vendor's is lost without the peer-memory module."""
    pairs = _counting_on_peer_api(facts, vendor, topology)
    return vendor.driver.dmabuf and all(can_use_dmabuf(facts, vendor, pair) for pair in pairs)


def _counting_on_peer_api(facts: HostFacts, vendor: VendorFacts, topology: Topology) -> Iterator[Pair]:
    own = (pair for pair in topology.pairs if pair.accelerator.device.vendor == vendor.name)
    return (p for p in own if counts_on_gpudirect(facts, p) and uses_peer_api(facts.vendor_of(p.nic.device)))
