"""Builds the input of a vendor's labeller: its cards and their partitions."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from agent.configuration.schema import Config
from agent.decide.partitions import partition_resource, partitions_of
from agent.persistence.memory import Card
from agent.state import Labels
from probes.facts import Device, HostFacts, VendorFacts
from probes.profile import Profile
from probes.readings import WHOLE
from probes.vendors.labeller import LabelledCard, LabelledHost, labeller_of


def labelled_host(
    vendor: VendorFacts, products: Mapping[str, str | None], config: Config, cards: Mapping[str, Card]
) -> LabelledHost:
    """`products` maps each card's address to its product name."""
    described, wanted = [], config.vendor(vendor.name)
    for device in vendor.cards:
        card = cards.get(address := str(device.address), Card(vendor.name))
        # Without readings, partitions can never be named, so label the card as a whole.
        parts = partitions_of(device, card) if config.metrics.enabled or "partitions" in card.traits else None
        shapes = None if parts is None else tuple(part.shape for part in parts)
        described.append(LabelledCard(products[address], card.traits, shapes))
    return LabelledHost(
        cards=described,
        settled=all(_listed(device, cards) == device.partitions.keys() for device in vendor.cards),
        strategy=wanted.mig_strategy,
        replicas=lambda shape: replicas_of(vendor.profile, config, shape),
        rename_shared=wanted.rename_shared,
    )


def replicas_of(profile: Profile, config: Config, shape: str | None = None) -> int:
    """The replica count of the vendor's main resource, or of a shape's resource under `mixed`."""
    name = config.resource_name(profile) or ""
    if shape and profile.resource and profile.resource.partition_name:
        name = partition_resource(replace(profile.resource, name=name), shape)
    return config.vendor(profile.name).replicas_of(name, config.replicas(profile))


def partition_labels(facts: HostFacts, published: Labels) -> set[str]:
    """The published label keys that describe partitions, for the vendors whose driver is up."""
    return {
        key
        for vendor in facts.vendors
        if (labeller := labeller_of(vendor.profile))
        if vendor.loaded and all(card.function.driver for card in vendor.cards)
        for key in published.get(labeller.FAMILY, ())
        if labeller.names_partitions(key)
    }


def _listed(device: Device, cards: Mapping[str, Card]) -> set[str]:
    """The names of the partitions that the library saw last."""
    card = cards.get(str(device.address))
    listing = card.traits.get("partitions", WHOLE) if card else WHOLE
    return set() if listing == WHOLE else {entry.partition(",")[0] for entry in listing.split()}
