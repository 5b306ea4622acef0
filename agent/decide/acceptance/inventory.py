"""Lists a node's hardware in the terms of `expect`, and derives an `expect` section from that list."""

from __future__ import annotations

import glob
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from agent.configuration.expect import Expect, ExpectedCards, ExpectedVendor
from agent.configuration.schema import Config
from agent.decide.acceptance import results
from agent.decide.intents import is_opted_out
from agent.persistence.memory import Card, Exercised, Memory
from agent.state import GpuDirect, NodeState, VendorState
from modules.policy import Policy
from probes.document import Section
from probes.facts import Device, HostFacts
from probes.profile import Profile
from probes.topology import Topology

NO_NIC = "none"
_ROLES = ("accelerator", "nic", "switch")
_FLOOR = 0.8  # a generated minimum rate, as a fraction of the slowest good card's
# For each rate test: its key in `expect`, and the factor from bytes a second to that key's unit.
FLOORS = {
    results.COPY_RATE: ("copy_gigabytes", 1e-9),
    results.PEER_RATE: ("peer_gigabytes", 1e-9),
    **{results.rate_of(test): ("rdma_gigabits", 8e-9) for test in results.TRANSFERS.values()},
}


class SeenCard(Section, frozen=True):
    """One card as observed. A field that is None is unknown."""

    address: str
    device_id: str | None
    model: str | None
    named: bool  # `model` comes from the driver, not only from the profile's table of ids
    in_use: bool = False  # False: the card is counted but not checked, like a switch
    set_aside: bool = False  # excluded, or passed through
    width: int | None = None
    ports: tuple[float, ...] | None = None  # Gb/s of the ports that are up, fastest first
    links: int | None = None
    pair: str | None = None
    firmware: str | None = None
    rates: dict[str, float] = {}  # by key in `expect`: the lowest rate of the tests that did not fail


class SeenVendor(Section, frozen=True):
    name: str
    driver: str | None
    gpudirect: GpuDirect | None
    cards: tuple[SeenCard, ...]


class Inventory(Section, frozen=True):
    kernel: str | None
    vendors: tuple[SeenVendor, ...] | None  # None: the bus cannot be read
    left_alone: tuple[str, ...] = ()  # vendors that are disabled or opted out


def take_inventory(
    facts: HostFacts,
    states: Sequence[VendorState],
    topology: Topology,
    cards: Mapping[str, Card],
    links: Mapping[str, int],
    exercised: Mapping[str, Exercised],
    left_alone: tuple[str, ...],
) -> Inventory:
    by_name = {state.name: state for state in states}
    vendors = []
    for vendor in facts.vendors:
        state, seen = by_name[vendor.name], []
        for device in vendor.devices:
            if device.role in _ROLES and not device.function.physical_function:
                card = _counted(device, cards.get(str(device.address), Card(vendor.name)))
                if device in vendor.cards:
                    card = replace(card, **_properties(facts, topology, device), in_use=True)
                    card = replace(card, links=links.get(card.address), rates=_rates(card.address, exercised))
                seen.append(replace(card, ports=None) if _is_coming_up(state) else card)
        stack = (state, *(by_name[each.name] for each in facts.rdma_vendors))
        route = None if any(map(_is_coming_up, stack)) else state.gpudirect
        vendors.append(SeenVendor(vendor.name, state.driver_version, route, tuple(seen)))
    return Inventory(facts.kernel.release, tuple(vendors) if facts.bus_readable else None, left_alone)


def inventory_of(state: NodeState, profiles: Sequence[Profile], config: Config) -> Inventory:
    topology, exercised = state.diagnosis.topology, state.diagnosis.exercised
    left_alone = vendors_left_alone(profiles, config, state.policy)
    return take_inventory(
        state.facts, state.vendors, topology, state.cards, state.links, exercised, left_alone
    )


def vendors_left_alone(profiles: Sequence[Profile], config: Config, policy: Policy) -> tuple[str, ...]:
    memory = Memory(node_labels=dict(policy.node_labels))
    return tuple(
        p.name for p in profiles if not config.vendor(p.name).enabled or is_opted_out(p, config, memory)
    )


def _is_coming_up(state: VendorState) -> bool:
    parts = (state.components.get(name) for name in ("driver", "peermem"))
    return any(part and part.state == "waiting" and part.reason != "snapshot" for part in parts)


def _counted(device: Device, card: Card) -> SeenCard:
    product, firmware = device.identity.product or card.product, card.traits.get("firmware")
    return SeenCard(
        str(device.address),
        device.function.device_id,
        product or device.model,
        bool(product),
        set_aside=not device.managed,
        firmware=firmware,
    )


def _properties(facts: HostFacts, topology: Topology, device: Device) -> dict[str, Any]:
    link = facts.routes[device.address].card.current
    properties: dict[str, Any] = {"width": link.width if link else None}
    if device.role == "accelerator":
        pair = topology.pair_of(device)
        return properties | {"pair": pair.distance.name if pair else NO_NIC}
    rates = [port.gigabits for port in device.ports if port.up is not False]
    # Once a driver is bound, a NIC without an RDMA device is known to have no port up.
    known = None not in rates and (device.ports or (device.function.driver and not device.rdma_devices))
    return properties | {"ports": tuple(sorted(filter(None, rates), reverse=True)) if known else None}


def _rates(address: str, exercised: Mapping[str, Exercised]) -> dict[str, float]:
    rates: dict[str, float] = {}
    for check in (
        each for stored in exercised.values() if stored.address == address for each in stored.checks
    ):
        if check.name in FLOORS and check.rates and check.result != "fail":
            key, scale = FLOORS[check.name]
            rates[key] = min(rates.get(key, math.inf), *(rate * scale for rate in check.rates.values()))
    return rates


def describe(inventory: Inventory) -> Expect:
    """An `expect` that this inventory meets, without addresses, serials or other traits of one machine."""
    vendors = (
        ExpectedVendor(vendor.name, _literal(vendor.driver), vendor.gpudirect, _entries(vendor.cards))
        for vendor in inventory.vendors or ()
        if vendor.cards
    )
    return Expect(_literal(inventory.kernel), tuple(vendors))


def _entries(cards: Sequence[SeenCard]) -> tuple[ExpectedCards, ...]:
    alike: dict[ExpectedCards, list[SeenCard]] = defaultdict(list)
    for card in cards:
        pair: Any = None if card.pair == NO_NIC else card.pair
        entry = ExpectedCards(
            model=_literal(card.model) or (None if card.device_id else "*"),
            device_id=card.device_id,
            count=1,
            width=card.width,
            ports=card.ports or (),
            links=card.links or None,
            pair=pair,
            firmware=_literal(card.firmware),
        )
        alike[entry].append(card)
    return tuple(replace(entry, count=len(some), **_floors(some)) for entry, some in alike.items())


def _floors(cards: Sequence[SeenCard]) -> dict[str, float]:
    keys = {key for card in cards for key in card.rates}
    lowest = {key: min(card.rates[key] for card in cards if key in card.rates) for key in keys}
    return {key: math.floor(rate * _FLOOR * 10) / 10 for key, rate in lowest.items() if rate * _FLOOR >= 0.1}


def _literal(text: str | None) -> str | None:
    """Escapes `text` into a glob that matches only itself."""
    return glob.escape(text) if text else None
