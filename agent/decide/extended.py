"""Extended resources in `dra` mode: the devices for pods that request a resource such as nvidia.com/gpu.

Each such device has the resource's name as an attribute, and the chart has a DeviceClass for each name.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from agent.allocation.offer import Claimable
from agent.configuration.schema import Config
from agent.decide.claims import VALUE_BYTES
from agent.decide.offers import OfferGroup, card_group, resource_of
from agent.persistence.memory import Card, Memory
from agent.state import NodeState, VendorState
from probes.facts import VendorFacts

GATE = "DRAExtendedResource"
GATES = (GATE, "AllAlpha", "AllBeta")
_BETA = (1, 36)  # the Kubernetes release from which the gate is on by default


def kubelet_serves(gates: Mapping[str, bool], version: str) -> bool:
    """Whether the kubelet supports DRA extended resources. If not, it starts pods without their devices."""
    release = tuple(map(int, re.findall("[0-9]{1,9}", version)[:2]))
    if release < _BETA:
        return gates.get(GATE, gates.get("AllAlpha", False))
    return gates.get(GATE, release > _BETA or gates.get("AllBeta", True))


def unshared_group(
    vendor: VendorFacts, state: VendorState, config: Config, cards: Mapping[str, Card]
) -> OfferGroup | None:
    """What the device plugin would offer without replicas. None for NICs that it offers only as a pool."""
    resource = resource_of(vendor.profile, config)
    if resource is None or resource.pooled:
        return None
    wanted = replace(config.vendor(vendor.name), replicas_by_resource={})
    config = replace(config, vendors={vendor.name: wanted})
    memory = Memory(cards=dict(cards)).with_boot(seen=frozenset(str(d.address) for d in vendor.devices))
    return card_group(vendor, state, replace(resource, replicas=1), config, memory)


def with_resources(state: NodeState, config: Config) -> Iterator[Claimable]:
    """Yields every DRA device, with a `resource` attribute if it can be requested by a resource name."""
    for facts, vendor in zip(state.facts.vendors, state.vendors, strict=False):
        offers = any(device.offered for device in vendor.claimable)
        group = unshared_group(facts, vendor, config, state.cards) if offers else None
        served = group.offers if group and not group.trouble else ()
        names = {unit: _attribute(offer.resource) for offer in served for unit in offer.devices}
        for device in vendor.claimable:
            name = names.get(_unit_of(device))
            yield replace(device, attributes={**device.attributes, "resource": name}) if name else device


def _unit_of(device: Claimable) -> str:
    """The id that this DRA device would have under the device plugin."""
    is_instance = "profile" in device.attributes
    return str(device.attributes["uuid"]) if is_instance else device.cdi_name.partition("=")[2]


def _attribute(resource: str) -> str:
    """The resource's name as an attribute value: hashed if too long, just as the chart does it."""
    return resource if len(resource) <= VALUE_BYTES else hashlib.sha256(resource.encode()).hexdigest()
