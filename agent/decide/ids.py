"""The kubelet's device ids for cards and their chips or partitions, and the variables for templates."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Container, Iterable, Mapping

from agent.allocation.offer import filled
from agent.persistence.memory import Card
from agent.state import VendorState
from probes.facts import Device, Unit
from probes.profile import Resource
from probes.shapes import DEVICE_ID

UNITS = "units"  # the trait that stores the units' ids, so that they stay listed while the driver is unloaded


def variables_of(device: Device, card: Card, unit: Unit | None = None) -> dict[str, str]:
    """The card's variables for id, environment and label templates. Unknown values are left out."""
    address, minor = str(device.address), unit.minor if unit else device.identity.minor
    values = {
        **card.traits,
        **device.attributes,
        # The address is a last resort: NVIDIA's runtime accepts one only in its legacy mode.
        "uuid": device.identity.uuid or card.uuid or card.traits.get("uuid", address),
        "address": address,
        "minor": "" if minor is None else str(minor),
        "deviceId": device.function.device_id or "",
    }
    return {name: value for name, value in values.items() if value}


def on_host(vendor: VendorState) -> set[str]:
    """The addresses of the vendor's cards, even those that no pod may get, except cards reserved for a VM."""
    cards = (each.device for each in vendor.devices if each.device.role in ("accelerator", "nic"))
    return {str(card.address) for card in cards if not card.reserved}


def unit_ids(card: Card) -> list[str]:
    return card.traits.get(UNITS, "").split()


def assign_ids(
    resource: Resource | None, usable: Iterable[tuple[Device, Card]], booked: Container[str] = ()
) -> Mapping[str, list[str]]:
    """The ids by address: one for each unit, or one for the card. Cards whose ids clash use their address."""
    cards = {str(device.address): (device, card) for device, card in usable}
    wanted = {address: _ids(resource, *each, booked) for address, each in cards.items()}
    counts = Counter(name for names in wanted.values() for name in names)
    return {
        address: names if all(counts[name] == 1 for name in names) else _plain(address, len(names))
        for address, names in wanted.items()
    }


def _ids(resource: Resource | None, device: Device, card: Card, booked: Container[str]) -> list[str]:
    units = device.units or (None,)
    # Do not keep a stored id that was made from the minor number: another card may have that number now.
    by_number = resource is not None and "{minor}" in (resource.id or "")
    own = (not by_number and card.id) or device.identity.uuid or str(device.address)
    ids = []
    for unit, otherwise in zip(units, _plain(own, len(units)), strict=True):
        name = unit.id if unit else None
        if name is None and resource and resource.id and (by_number or own not in booked):
            short = (resource.name_for(device.function.device_id) or resource.name).partition("/")[2]
            name = filled(resource.id, variables_of(device, card, unit) | {"resource": short})
        ids.append(name if name and re.fullmatch(DEVICE_ID, name) else otherwise)
    return ids


def _plain(own: str, count: int) -> list[str]:
    return [f"{own}-{number}" if number else own for number in range(count)]
