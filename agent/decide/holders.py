"""Which pods hold which cards, whichever plugin gave them out."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from agent.decide.claims import device_name
from agent.decide.offers import Stock
from agent.hami import is_share
from agent.memory import Card
from agent.offer import DRA_DRIVER, Offer
from agent.state import DeviceState, Holding, KubeletFacts, Owner, VendorState
from probes.facts import Device
from probes.profile import matches


def held_by_others(
    stock: Stock, state: VendorState, holdings: Sequence[Holding], cards: Mapping[str, Card]
) -> set[str]:
    """The cards that pods hold under ids that the kubelet cannot tie to ours."""
    offers = {offer.resource: offer for offer in stock.offers}
    offered = {device.card for offer in stock.offers for device in offer.devices.values()}
    devices = [each.device for each in state.devices if str(each.device.address) in offered]
    held: set[str] = set()
    for holding in holdings:
        offer = offers.get(holding.resource, Offer(holding.resource, {}))
        foreign = [
            name
            for name in holding.ids
            if name not in offer.devices and not (offer.assigned and is_share(name))
        ]
        by_node = [device for device in devices if _has_node(device, holding.nodes)]
        if not foreign and not offer.assigned:  # a reboot can give a pod's replayed node to another card
            booked = [offer.devices[name].card for name in holding.ids]
            held.update(str(device.address) for device in by_node if str(device.address) not in booked)
        if not foreign:
            continue
        if not matches(holding.resource, stock.resource.aliases):  # a name that an earlier configuration had
            ids = " ".join(foreign)
            held.update(str(d.address) for d in devices if _names(ids, d, cards.get(str(d.address))))
            continue
        named = [[d for d in devices if _names(name, d, cards.get(str(d.address)))] for name in foreign]
        # An id that cannot be traced could be any of the cards.
        found = by_node or ([d for hits in named for d in hits] if all(named) else devices)
        held.update(str(device.address) for device in found)
    return held


def withhold(offer: Offer, cards: set[str] | None) -> Offer:
    """Marks the devices of `cards` unhealthy, or with None all of them."""
    devices = {
        name: replace(device, healthy=False) if cards is None or device.card in cards else device
        for name, device in offer.devices.items()
    }
    return replace(offer, devices=devices)


def _has_node(device: Device, paths: Sequence[str]) -> bool:
    return any(node.path in paths for node in device.nodes)


def _names(device_id: str, device: Device, card: Card | None) -> bool:
    """Vendors' plugins decorate a UUID or an address: `<uuid>::2`, `<uuid>-7`."""
    remembered = (card.uuid, card.traits.get("uuid")) if card else ()
    names = filter(None, (str(device.address), device.identity.uuid, *remembered))
    return any(re.search(rf"(?i)(?<![0-9a-f]){re.escape(name)}(?![0-9a-f])", device_id) for name in names)


def attribute(
    state: VendorState, stocks: Sequence[Stock], kubelet: KubeletFacts, cards: Mapping[str, Card]
) -> VendorState:
    """Gives each device the containers that hold it, through us or through another plugin."""
    offers = {offer.resource: offer for stock in stocks for offer in stock.offers}
    aliases = [alias for stock in stocks for alias in stock.resource.aliases]
    pools = {stock.resource.name for stock in stocks if stock.resource.pooled}
    answered = {(each.resource, each.ids): each.nodes for each in kubelet.holdings}
    ours = [holding for holding in kubelet.containers if matches(holding.resource, (*aliases, DRA_DRIVER))]

    def holds(holding: Holding, device: Device) -> bool:
        if holding.resource == DRA_DRIVER:
            return device_name(device.vendor, str(device.address)) in holding.ids
        offer = offers.get(holding.resource, Offer(holding.resource, {}))
        if offer.assigned and (nodes := answered.get((holding.resource, holding.ids))):
            return _has_node(device, nodes)
        if holding.resource in pools:
            return any(_has_node(device, seat.nodes) for seat in list(offer.devices.values())[:1])
        return any(
            offer.devices[name].card == str(device.address)
            if name in offer.devices
            else _names(name, device, cards.get(str(device.address)))
            for name in holding.ids
        )

    def owners(each: DeviceState) -> tuple[Owner, ...]:
        return tuple(dict.fromkeys(h.owner for h in ours if h.owner and holds(h, each.device)))

    return replace(state, devices=tuple(replace(each, owners=owners(each)) for each in state.devices))
