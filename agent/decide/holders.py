"""Which pods hold which cards, whichever plugin gave them out."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from agent.allocation.hami import is_share
from agent.allocation.offer import DRA_DRIVER, Offer
from agent.decide.claims import device_name, instance_name, is_of
from agent.decide.ids import unit_ids
from agent.decide.offers import OfferGroup
from agent.decide.partitions import partitions_of
from agent.persistence.memory import Card
from agent.state import DeviceState, Holding, KubeletFacts, Owner, VendorState
from probes.facts import Device
from probes.globs import matches

_AFTER_NO_HEX = re.compile("(?<![0-9a-f])")
_HEX = frozenset("0123456789abcdef")


class _Index:
    """Finds cards' addresses by a device id or a device node, at a cost that does not grow with the cards."""

    def __init__(self, devices: Iterable[Device], cards: Mapping[str, Card]) -> None:
        self._by_name: dict[str, set[str]] = defaultdict(set)
        self._by_node: dict[str, set[str]] = defaultdict(set)
        self.addresses: set[str] = set()
        for device in devices:
            self.addresses.add(address := str(device.address))
            card = cards.get(address)
            remembered = (card.id, card.uuid, card.traits.get("uuid"), *unit_ids(card)) if card else ()
            for name in filter(None, (address, device.identity.uuid, *remembered)):
                self._by_name[name.lower()].add(address)
            for node in device.nodes:
                self._by_node[node.path].add(address)
        self._lengths = {len(name) for name in self._by_name}

    def named_in(self, device_id: str) -> set[str]:
        """The cards whose UUID or address occurs in the id. Plugins add suffixes: `<uuid>::2`, `<uuid>-7`."""
        text, found = device_id.lower(), set()
        for start in map(re.Match.start, _AFTER_NO_HEX.finditer(text)):
            for length in self._lengths:
                end = start + length
                if end <= len(text) and text[start:end] in self._by_name and text[end : end + 1] not in _HEX:
                    found |= self._by_name[text[start:end]]
        return found

    def with_nodes(self, paths: Iterable[str]) -> set[str]:
        return {address for path in paths for address in self._by_node.get(path, ())}


def held_under_other_ids(
    group: OfferGroup, state: VendorState, holdings: Sequence[Holding], cards: Mapping[str, Card]
) -> set[str]:
    """The cards that pods hold under ids other than ours, which the kubelet would therefore think free."""
    offers = {offer.resource: offer for offer in group.offers}
    offered = {device.card for offer in group.offers for device in offer.devices.values()}
    index = _Index((each.device for each in state.devices if str(each.device.address) in offered), cards)
    held: set[str] = set()
    for holding in holdings:
        offer = offers.get(holding.resource, Offer(holding.resource, {}))
        foreign = [
            name
            for name in holding.ids
            if name not in offer.devices and not (offer.assigned and is_share(name))
        ]
        by_node = index.with_nodes(holding.nodes)
        if not foreign and not offer.assigned:  # after a reboot, a pod's device node may be another card's
            held |= by_node - {offer.devices[name].card for name in holding.ids}
        if not foreign:
            continue
        named = [index.named_in(name) for name in foreign]
        if not matches(holding.resource, group.resource.aliases):  # a resource of an earlier configuration
            held.update(*named)
        elif by_node:
            held |= by_node
        elif all(named):
            held.update(*named)
        else:  # an id that cannot be traced could be any of the cards
            return index.addresses
    return held


def given_out(
    devices: Sequence[Device],
    resources: Sequence[str],
    holdings: Sequence[Holding],
    cards: Mapping[str, Card],
) -> set[str]:
    """The cards that pods hold. An untraceable id of one of `resources` counts as holding every card."""
    index, held = _Index(devices, cards), set[str]()
    for holding in holdings:
        traced = index.with_nodes(holding.nodes).union(*map(index.named_in, holding.ids))
        held |= traced or (
            index.addresses if matches(holding.resource, resources) and not holding.nodes else set()
        )
    return held


def withhold(offer: Offer, cards: set[str] | None) -> Offer:
    """Marks the devices of `cards` unhealthy, or with None all of them."""
    devices = {
        name: replace(device, healthy=False) if cards is None or device.card in cards else device
        for name, device in offer.devices.items()
    }
    return replace(offer, devices=devices)


def with_owners(
    state: VendorState, groups: Sequence[OfferGroup], kubelet: KubeletFacts, cards: Mapping[str, Card]
) -> VendorState:
    """Gives each device the containers that hold it, through us or through another plugin."""
    offers = {offer.resource: offer for group in groups for offer in group.offers}
    aliases = [alias for group in groups for alias in group.resource.aliases]
    pools = {group.resource.name for group in groups if group.resource.pooled}
    answered = {(each.resource, each.ids): each.nodes for each in kubelet.holdings}
    ours = [holding for holding in kubelet.containers if matches(holding.resource, (*aliases, DRA_DRIVER))]

    index = _Index((each.device for each in state.devices), cards)

    def held(holding: Holding) -> set[str]:
        if holding.resource == DRA_DRIVER:
            return {at for at in index.addresses if any(is_of(name, state.name, at) for name in holding.ids)}
        offer = offers.get(holding.resource, Offer(holding.resource, {}))
        if offer.assigned and (nodes := answered.get((holding.resource, holding.ids))):
            return index.with_nodes(nodes)
        if holding.resource in pools:
            return index.with_nodes(offer.pool_nodes)
        found = {offer.devices[name].card for name in holding.ids if name in offer.devices}
        return found.union(*(index.named_in(name) for name in holding.ids if name not in offer.devices))

    # Maps a partition's device-plugin id, and its DRA name, to its card's address and its UUID.
    known = {
        name: (address, part.uuid)
        for each in state.devices
        if each.device.partitions and (address := str(each.device.address)) in cards
        for part in partitions_of(each.device, cards[address]) or ()
        for name in (part.uuid, instance_name(device_name(state.name, address), part))
    }
    # By address, each owner once and in order, with the partitions that it has there.
    owners: dict[str, dict[Owner, frozenset[str]]] = defaultdict(dict)
    for holding in ours:
        if holding.owner:
            # `<uuid>::2` is a replica.
            parts = {known[name] for each in holding.ids if (name := each.partition("::")[0]) in known}
            for address in held(holding).union(at for at, _ in parts):
                before = owners[address].get(holding.owner, frozenset())
                owners[address][holding.owner] = before.union(uuid for at, uuid in parts if at == address)

    def owned(each: DeviceState) -> DeviceState:
        own = owners[str(each.device.address)]
        in_part = {owner: parts for owner, parts in own.items() if parts}
        return replace(each, owners=tuple(own), partitions_held=in_part)

    return replace(state, devices=tuple(map(owned, state.devices)))
