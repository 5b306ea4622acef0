"""Card identities that outlive driver reloads and reboots.

The kubelet tracks devices by id, so a new id for a card in use would let a second pod get that card.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

from msgspec.structs import replace

from agent.configuration.schema import Config
from agent.decide.exclusions import excludes_by_uuid
from agent.decide.ids import UNITS, assign_ids
from agent.decide.minors import NUMBERED_FOR, binding_of
from agent.decide.roles import REMEMBERED_ROLES, remembered_role, uncounted_card
from agent.persistence.memory import Card, Memory
from agent.state import Sample, VendorState
from modules.verdict import skipped, waiting
from probes.devices import is_sought
from probes.facts import Device, HostFacts, VendorFacts
from probes.profile import LABELLED_TRAITS, Profile
from probes.readings import Readings
from probes.vendors.labeller import labeller_of

_KEPT_TRAITS = (*LABELLED_TRAITS, "uuid", "peers", "board", "partitions", "firmware")
_OF_A_SHAPE = "partition."  # prefix of the traits partition.<shape>.<attribute>


def await_identity(
    vendor: VendorFacts, state: VendorState, memory: Memory, config: Config, *, sampling: bool
) -> VendorState:
    """Makes ready cards wait until they are identified, and skips those excluded by a remembered UUID.

    A driver may not know a card's UUID until something, such as the vendor's library, has opened the card.
    """
    devices = []
    for each in state.devices:
        address, verdict = str(each.device.address), each.verdict
        if verdict.state == "ready" and sampling and _awaits_library(vendor, each.device, memory):
            verdict = waiting("identifying", f"its library has yet to name {address}")
        elif verdict.state == "ready" and not each.device.identity.final:
            card = memory.cards.get(address)
            if vendor.library and sampling:
                verdict = waiting("identifying", f"the driver does not know the UUID of {address} yet")
            elif card and config.vendor(vendor.name).excludes(address, card.uuid):
                verdict = skipped("excluded", f"vendors.{vendor.name}.exclude lists {card.uuid}")
        elif verdict.state == "ready" and sampling and not each.device.identity.uuid:
            card = memory.cards.get(address)
            if not (card and "uuid" in card.traits) and excludes_by_uuid(config, vendor.name):
                verdict = waiting("identifying", f"{address} may be excluded; its library has yet to name it")
        devices.append(replace(each, verdict=verdict))
    return replace(state, devices=tuple(devices))


def _awaits_library(vendor: VendorFacts, device: Device, memory: Memory) -> bool:
    """Whether the vendor's library has yet to report the card's id or minor number.

    A reported minor is valid only until the driver binds to the card again.
    """
    resource, card = vendor.profile.resource, memory.cards.get(str(device.address))
    if not (vendor.library and ((resource and resource.id) or "minor" in vendor.profile.attributes)):
        return False
    return not (card and card.id) or card.traits.get(NUMBERED_FOR) not in (None, binding_of(device, memory))


def forget_unmatched(memory: Memory, facts: HostFacts, config: Config, profiles: Sequence[Profile]) -> Memory:
    """Forgets the cards that the configuration no longer selects, so that they are not reported missing."""
    unsought = {profile.name for profile in profiles if not is_sought(profile, config.vendors)}
    unmatched = memory.boot.seen & facts.other_functions
    cards = {at: c for at, c in memory.cards.items() if at not in unmatched and c.vendor not in unsought}
    return memory if len(cards) == len(memory.cards) else replace(memory, cards=cards)


def remember_cards(
    memory: Memory,
    vendors: Sequence[VendorState],
    samples: Mapping[str, Sample],
    profiles: Sequence[Profile] = (),
    booked: Container[str] = (),
) -> Memory:
    """Records each card's identity and traits. `booked` are the device ids that pods hold."""
    by_name = {profile.name: profile for profile in profiles}
    cards, seen = dict(memory.cards), set(memory.boot.seen)
    by_uuid = {card.uuid: address for address, card in memory.cards.items() if card.uuid}
    for each in (each for vendor in vendors for each in vendor.devices):
        device, address = each.device, str(each.device.address)
        if device.role in REMEMBERED_ROLES:
            cards[address] = uncounted_card(device)
            seen.discard(address)
        if device.role not in ("accelerator", "nic") or device.function.physical_function:
            continue
        uuid, card = device.identity.uuid, memory.cards.get(address)
        if uuid and by_uuid.get(uuid, address) != address:  # it has moved to another slot
            moved = memory.cards[by_uuid[uuid]]
            card = moved if moved.id == uuid else None
            if cards.get(by_uuid[uuid]) is moved:
                del cards[by_uuid[uuid]]
        another = card is not None and uuid and card.uuid and card.uuid != uuid
        if card is None or card.vendor != device.vendor or another or remembered_role(card):
            card = Card(device.vendor)
        sample = samples.get(device.vendor)
        readings = sample.devices.get(address) if sample else None
        traits = readings.traits if readings else {}
        if device.identity.firmware:
            traits = {"firmware": device.identity.firmware, **traits}
        usable = each.verdict.state == "ready"
        cards[address] = Card(
            vendor=device.vendor,
            id=card.id or ((uuid or address) if usable else None),
            uuid=uuid or card.uuid,
            product=device.identity.product or traits.get("product") or card.product,
            traits=_remembered_traits(card.traits, traits, by_name.get(device.vendor)),
        )
        if (profile := by_name.get(device.vendor)) and device.function.driver:
            own = _with_attributes(cards[address].traits, profile, device, readings)
            own |= {NUMBERED_FOR: binding_of(device, memory)} if "minor" in traits else {}
            cards[address] = replace(cards[address], traits=own)
        seen.add(address)
    for vendor in (each for each in vendors if each.name in by_name):
        cards |= _with_ids(by_name[vendor.name], vendor, cards, booked)
    _replace_absent(cards, memory, [each.device for vendor in vendors for each in vendor.devices])
    return replace(memory, cards=cards).with_boot(seen=frozenset(seen))


def _remembered_traits(
    before: Mapping[str, str], read: Mapping[str, str], profile: Profile | None
) -> dict[str, str]:
    """Merges newly read traits into the stored ones. A new partition list replaces all per-shape traits."""
    labeller = labeller_of(profile) if profile else None
    names = (*_KEPT_TRAITS, *(labeller.TRAITS if labeller else ()))
    traits = {**before, **{name: read[name] for name in names if name in read}}
    if "partitions" not in read:
        return traits
    others = {name: value for name, value in traits.items() if not name.startswith(_OF_A_SHAPE)}
    return others | {name: value for name, value in read.items() if name.startswith(_OF_A_SHAPE)}


def _with_attributes(
    before: Mapping[str, str], profile: Profile, device: Device, readings: Readings | None
) -> dict[str, str]:
    """Updates the profile's attributes among a card's traits.

    An attribute that no source reports any more is dropped, but only once every source has answered.
    """
    all_heard = not device.pending and (readings.checked if readings else not profile.telemetry.source)
    kept = {name: value for name, value in before.items() if not (all_heard and name in profile.attributes)}
    read = {
        name: value
        for name, value in (readings.traits if readings else {}).items()
        if name in profile.attributes
    }
    by_device = profile.resource and profile.resource.name_by_device and device.function.device_id
    return {**kept, **device.attributes, **read, **({"deviceId": by_device} if by_device else {})}


def _with_ids(
    profile: Profile, vendor: VendorState, cards: Mapping[str, Card], booked: Container[str]
) -> dict[str, Card]:
    """Assigns ids to the usable cards that have an id template or several units. Returns those cards."""
    templated = profile.resource is not None and profile.resource.id is not None
    usable = (each.device for each in vendor.devices if each.verdict.state == "ready")
    pairs = [
        (device, card)
        for device in usable
        if (card := cards.get(str(device.address))) and card.id
        if templated or device.units or UNITS in card.traits
    ]
    ids, named = assign_ids(profile.resource, pairs, booked), {}
    for device, card in pairs:
        own = ids[address := str(device.address)]
        traits = {name: value for name, value in card.traits.items() if name != UNITS}
        named[address] = replace(
            card, id=own[0], traits=traits | ({UNITS: " ".join(own)} if device.units else {})
        )
    return named


def _replace_absent(cards: dict[str, Card], before: Memory, devices: list[Device]) -> None:
    """For each new card, forgets one absent card of the same kind, which is taken to have moved.

    In a VM, cards can come back at other addresses: any card after a reboot, and a NIC at any time.
    """
    present = {str(device.address) for device in devices}
    for device in devices:
        if str(device.address) in cards and str(device.address) not in before.cards:
            absent = cards.keys() - present - (set() if device.role == "nic" else before.boot.seen)
            # Compare roles too: a returning VM network port must not replace a missing fabric NIC.
            kind = device.vendor, remembered_role(cards[str(device.address)])
            alike = (at for at in absent if (cards[at].vendor, remembered_role(cards[at])) == kind)
            if replaced := sorted(alike):
                del cards[replaced[0]]
