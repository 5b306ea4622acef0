"""What to offer the kubelet of a vendor's accelerators."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from agent.allocation.offer import Offer, OfferedDevice
from agent.configuration.schema import Config
from agent.decide.ids import on_host, unit_ids, variables_of
from agent.decide.label_text import sanitise
from agent.decide.layouts import REPARTITIONING
from agent.decide.list_size import too_many
from agent.decide.partitions import Partition, partition_resource, partitions_of
from agent.persistence.memory import Card, Memory
from agent.state import DeviceState, VendorState
from modules.verdict import Verdict, failed
from probes.facts import Device, Unit, VendorFacts
from probes.profile import Profile, Resource

_REPLICA = "::"


class OfferGroup(Struct, frozen=True):
    """Devices that only one plugin may serve, and the resources that they are offered as."""

    resource: Resource
    offers: Sequence[Offer]
    trouble: Verdict | None = None  # why none of them is usable


def resource_of(profile: Profile, config: Config) -> Resource | None:
    """The profile's resource as configured. Its default name remains an alias for the same cards."""
    name = config.resource_name(profile)
    if name is None:
        return None
    default = profile.resource or Resource(name)
    wanted = config.vendor(profile.name)
    names = (name, *wanted.resource_by_model.values(), default.name, *default.name_by_device.values())
    # Other names are aliases, since only one resource may own a card. Pools can share a NIC, so need none.
    prefixed = default.partition_name not in (None, "{shape}")  # a bare * would take the whole domain
    partitions = [partition_resource(replace(default, name=name), "*")] if prefixed else []
    aliases = (*names, *(f"{each}.shared" for each in names), *partitions, *default.aliases)
    return replace(
        default,
        name=name,
        name_by_device={} if wanted.resource_name else default.name_by_device,
        replicas=config.replicas(profile),
        aliases=(name,) if default.pooled else aliases,
    )


def make_offer(vendor: VendorFacts, resource: str, devices: Iterable[OfferedDevice]) -> Offer:
    usual = vendor.profile.resource is not None and resource == vendor.profile.resource.name
    return Offer(
        resource=resource,
        devices=_by_id(devices),
        shared_nodes=tuple(node.path for node in vendor.shared_nodes if node.usable),
        name=vendor.name if usual else socket_name(vendor.name, resource),
        renamed=vendor.renamed_nodes,
    )


def _by_id(devices: Iterable[OfferedDevice]) -> dict[str, OfferedDevice]:
    """Indexes devices by id. A healthy one wins: an absent card's stored number may now be another's."""
    listed: dict[str, OfferedDevice] = {}
    for device in devices:
        if device.healthy or device.id not in listed:
            listed[device.id] = device
    return listed


def address_variable(resource: str) -> dict[str, str]:
    """The template of the SR-IOV device plugin's PCIDEVICE_* variable, for a NIC that a pod owns."""
    return {"PCIDEVICE_" + re.sub("[./]", "_", resource).upper(): "{address}"}


def socket_name(vendor: str, resource: str) -> str:
    """A short name for the resource's socket: a socket path holds 107 bytes, a resource name up to 316."""
    return f"{vendor}-{zlib.crc32(resource.encode()):08x}"


def card_group(
    vendor: VendorFacts, state: VendorState, resource: Resource, config: Config, memory: Memory
) -> OfferGroup:
    wanted = config.vendor(vendor.name)
    units: dict[str, list[OfferedDevice]] = {}
    shapes, modes, divided = set(), set(), False
    for card, each, whole in cards_of(state, memory):
        mode = card.traits.get("shape") if resource.partition_name else None
        name = (
            (mode and wanted.partition_strategy == "mixed" and partition_resource(resource, mode))
            or _model_resource(wanted.resource_by_model, card, each)
            or resource.name_for(card.traits.get("deviceId"))
            or resource.name
        )
        modes |= {mode} if mode and each and each.verdict.state == "ready" else set()
        partitions = (
            partitions_of(each.device if each else None, card) if wanted.mig_strategy != "none" else None
        )
        if partitions is None:
            units.setdefault(name, []).extend(parts := units_of(card, each, whole))
            divided |= len(parts) > 1
        # A card that waits for its layout does not keep the others from pods.
        if not (each and each.verdict.reason == REPARTITIONING):
            shapes |= {"whole cards"} if partitions is None else {part.shape for part in partitions}
        for part in partitions or ():
            mixed = wanted.mig_strategy == "mixed"
            own = partition_resource(resource, part.shape) if mixed else name
            units.setdefault(own, []).append(_partition(whole, part))
    offers, trouble = [], None
    # Until a card has an id, its resource is listed empty.
    due = {resource.name_for(card.function.device_id) or resource.name for card in vendor.cards}
    for name, some in sorted(units.items()) or [(each, []) for each in sorted(due or [resource.name])]:
        replicas = wanted.replicas_of(name, resource.replicas)
        shared = replicas > 1
        name += ".shared" * (shared and wanted.rename_shared)
        key = f"vendors.{vendor.name}.replicas"
        excess = too_many(name, some, replicas, _REPLICA, key) if shared else None
        offer = replace(
            make_offer(vendor, name, () if excess else _replicas(some, replicas)),
            env={**(address_variable(name) if vendor.profile.provides_rdma else {}), **resource.env},
            partial_env=resource.partial_env,
            divided=divided and not shared,
            pack=wanted.replica_policy == "pack",
            one_per_container=shared and wanted.one_per_container,
        )
        if resource.partial_env and on_host(state) - {each.card for each in some}:  # no pod gets all cards
            offer = replace(offer, env={**offer.env, **resource.partial_env})
        offers.append(offer)
        trouble = trouble or excess
    if wanted.mig_strategy == "single" and len(shapes) > 1:
        message = f"migStrategy is single, but this host has {' and '.join(sorted(shapes))}"
        return OfferGroup(
            resource, offers, failed("mig-not-uniform", message, "Partition all alike, or use mixed.")
        )
    if wanted.partition_strategy == "single" and len(modes) > 1:
        message = f"partitionStrategy is single, but this host's cards are in {' and '.join(sorted(modes))}"
        remedy = f"Partition all alike, or set vendors.{vendor.name}.partitionStrategy to mixed."
        trouble = failed("partitions-not-uniform", message, remedy)
    return OfferGroup(resource, offers, trouble)


def units_of(card: Card, state: DeviceState | None, whole: OfferedDevice) -> list[OfferedDevice]:
    """A card's chips or partitions, or else the card itself."""
    ids = unit_ids(card)
    if state and ids and len(ids) == len(state.device.units):
        return [_offered(name, card, state, unit) for name, unit in zip(ids, state.device.units, strict=True)]
    return [replace(whole, id=name, unit=name, healthy=False, nodes=()) for name in ids] or [whole]


def cards_of(state: VendorState, memory: Memory) -> Iterator[tuple[Card, DeviceState | None, OfferedDevice]]:
    """Yields each card to list. One that has left the bus stays, so that capacity shows what is missing."""
    on_bus = {str(each.device.address): each for each in state.devices}
    for address, card in sorted(memory.cards.items()):
        if card.vendor != state.name or card.id is None or address not in memory.boot.seen:
            continue
        each = on_bus.get(address)
        if each is None:
            yield card, None, OfferedDevice(card.id, healthy=False)
        elif each.verdict.state != "skipped":
            yield card, each, _offered(card.id, card, each)


def _model_resource(by_model: dict[str, str], card: Card, state: DeviceState | None) -> str | None:
    if not by_model:
        return None
    model = model_of(card, state.device if state else None)
    return next((name for pattern, name in by_model.items() if is_model(model, pattern)), None)


def model_of(card: Card | None, device: Device | None) -> str:
    return (card and card.product) or (device and (device.model or device.function.device_id)) or ""


@lru_cache(maxsize=1024)
def is_model(model: str, pattern: str) -> bool:
    """Whether the glob matches the model, spelt as in `accelnode probe` or as in its label."""
    spellings = model.replace("\xa0", " "), sanitise(model)
    return any(fnmatchcase(spelling.lower(), pattern.lower()) for spelling in spellings)


def _partition(whole: OfferedDevice, part: Partition) -> OfferedDevice:
    return replace(
        whole,
        id=part.uuid,
        unit=part.uuid,
        healthy=whole.healthy and bool(part.nodes),
        nodes=(*whole.nodes, *part.nodes),
        variables={**whole.variables, "uuid": part.uuid},
    )


def _replicas(units: Sequence[OfferedDevice], count: int) -> Sequence[OfferedDevice]:
    if count == 1:
        return units
    return [replace(unit, id=f"{unit.id}{_REPLICA}{index}") for unit in units for index in range(count)]


def _offered(card_id: str, card: Card, state: DeviceState, unit: Unit | None = None) -> OfferedDevice:
    device = state.device
    return OfferedDevice(
        id=card_id,
        unit=card_id,
        healthy=state.verdict.state == "ready",
        numa_node=device.function.numa_node,
        nodes=tuple(node.path for node in (unit or device).nodes if node.usable),
        variables=variables_of(device, card, unit),
    )
