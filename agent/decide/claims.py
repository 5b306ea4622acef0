"""Dynamic Resource Allocation: what to publish of each card, and what a claim's containers are given."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec.structs import replace

from agent.allocation.offer import CdiDevice, CdiSpec, Claimable, environment, joined
from agent.decide.ids import on_host, unit_ids, variables_of
from agent.decide.partitions import Partition, partitions_of
from agent.persistence.memory import Card, Claim, Memory
from agent.state import DeviceState, Diagnosis, VendorState
from probes.profile import Profile
from probes.topology import Topology
from probes.utf8 import cut_to_bytes

CLAIM_KIND = "accelnode.io/claim"
_STANDARD = "resource.kubernetes.io/"
VALUE_BYTES = 64
_NAME_BYTES = 63


def device_name(vendor: str, address: str) -> str:
    return f"{vendor}-{re.sub('[:.]', '-', address)}"


def instance_name(card: str, part: Partition) -> str:
    """The DRA device name of a MIG instance. `card` is the DRA device name of its GPU."""
    return f"{card}-{part.key[len(card) + 1 - _NAME_BYTES :]}"


def is_of(name: str, vendor: str, address: str) -> bool:
    """Whether a claim's device is this card, or one of its chips, partitions or MIG instances."""
    return f"{name}-".startswith(f"{device_name(vendor, address)}-")


def claimable(
    state: VendorState, memory: Memory, topology: Topology, profile: Profile | None = None
) -> Iterator[Claimable]:
    """Yields the vendor's DRA devices, none marked as offered yet.

    Unhealthy devices are included, since a claim may hold them.
    """
    on_bus = {str(each.device.address): each for each in state.devices}
    for address, card in sorted(memory.cards.items()):
        each = on_bus.get(address)
        left_alone = each and each.verdict.state == "skipped" and not each.device.virtual
        if card.vendor != state.name or card.id is None or left_alone:
            continue
        devices = list(_units(state, address, card, each, topology, profile))
        whole = devices[0]
        if each and (instances := partitions_of(each.device, card)) is not None:
            devices = [_instance(whole, card, part) for part in instances]
        holders = {
            name: claim
            for claim in memory.claims.values()
            for name in claim.devices
            if is_of(name, state.name, address) and not claim.observes
        }
        lost = sorted(holders.keys() - {device.name for device in devices})
        if lost:
            # That claim's container keeps the card's device nodes, and so can reach the new partitions.
            claim = holders[lost[0]]
            why = f"the claim {claim.namespace}/{claim.name} still holds {lost[0]}, of an earlier layout"
            devices = [d if d.name in holders else replace(d, trouble=d.trouble or why) for d in devices]
        yield from devices
        gone = f"{address} is partitioned differently now" if each else whole.trouble
        yield from (Claimable(name, address, "", gone) for name in lost)
        if not (devices or lost):
            yield replace(whole, trouble=f"{address} is in MIG mode, and no instance of it is known")


def is_lost(device: Claimable) -> bool:
    """Whether the device no longer exists, and is listed only because a claim holds it."""
    return not device.cdi_name


def _units(
    state: VendorState,
    address: str,
    card: Card,
    each: DeviceState | None,
    topology: Topology,
    profile: Profile | None,
) -> Iterator[Claimable]:
    """A card's chips or partitions, or else the card itself. `each` is None if the card has left the bus."""
    ids, memory_size = unit_ids(card) or [card.id or address], card.traits.get("memory", "")
    shares = len(ids) if "shape" in card.traits else 1  # partitions split the memory; chips have their own
    for number, unit_id in enumerate(ids):
        name = device_name(state.name, address) + f"-{number}" * bool(number)
        device = Claimable(name, address, f"accelnode.io/{state.name}={unit_id}", None)
        if each is None:
            yield replace(device, trouble=f"{address} is not on the bus")
            continue
        own = {"shape": card.traits.get("shape"), "part": number if len(ids) > 1 else None}
        variables = variables_of(each.device, card, next(iter(each.device.units[number:]), None))
        env, partial_env = (environment(some, [variables]) for some in _templates(profile))
        yield replace(
            device,
            trouble=None if each.verdict.state == "ready" else each.verdict.message,
            attributes=_attributes(each, card.product, state.driver_version, topology, own),
            mebibytes=int(memory_size) // shares if memory_size.isdecimal() else None,
            rdma_devices=each.device.rdma_devices if each.device.role == "nic" else (),
            env=env,
            partial_env=partial_env,
        )


def _instance(whole: Claimable, card: Card, part: Partition) -> Claimable:
    """A MIG instance. Its CDI name uses the stable key: the kubelet replays it when a container restarts."""
    parent = whole.attributes.get("uuid") or card.uuid or card.traits.get("uuid")
    own = {"profile": part.shape, "uuid": part.uuid, **({"parentUUID": parent} if parent else {})}
    memory_size = card.traits.get(f"partition.{part.shape}.memory", "")
    return replace(
        whole,
        name=instance_name(whole.name, part),
        cdi_name=f"{whole.cdi_name.partition('=')[0]}={part.key}",
        trouble=whole.trouble or (None if part.nodes else f"the device nodes of {part.uuid} are missing"),
        attributes={**whole.attributes, **own},
        mebibytes=int(memory_size) if memory_size.isdecimal() else None,
    )


def _templates(profile: Profile | None) -> tuple[Mapping[str, str], Mapping[str, str]]:
    """The profile's `env` and `partial_env` templates for claims.

    Claims are delivered by CDI, so variables that ask the vendor's runtime for devices are left out.
    """
    if profile is None or profile.resource is None:
        return {}, {}
    idle = profile.container.runtime.idle_env if profile.container.runtime else {}
    return {k: v for k, v in profile.resource.env.items() if k not in idle}, profile.resource.partial_env


def _attributes(
    state: DeviceState,
    product: str | None,
    driver_version: str | None,
    topology: Topology,
    own: Mapping[str, str | int | None],
) -> dict[str, str | int]:
    device = state.device
    place = next((p for p in (*topology.accelerators, *topology.nics) if p.device is device), None)
    pair = topology.pair_of(device)
    nic = device if device.role == "nic" else pair and pair.nic.device
    values = {
        "vendor": device.vendor,
        "role": device.role,
        "model": product or device.model or device.function.device_id,
        "uuid": device.identity.uuid,
        "driverVersion": driver_version,
        "rdmaDevice": next(iter(device.rdma_devices), None),
        "linkLayer": next((port.link_layer for port in device.ports), None),
        f"{_STANDARD}pciBusID": str(device.address),
        f"{_STANDARD}pcieRoot": place.route.root if place else None,
        f"{_STANDARD}numaNode": place.numa_node if place else None,
        "pcieSwitch": place.switches[-1] if place and place.switches else None,
        # An accelerator and its NIC both carry the NIC's address, so a claim can match on this value.
        "pair": str(nic.address) if nic else None,
        **own,
    }
    return {
        name: cut_to_bytes(value, VALUE_BYTES) if isinstance(value, str) else value
        for name, value in values.items()
        if value is not None
    }


def with_verdicts(state: VendorState, diagnosis: Diagnosis) -> VendorState:
    """Adds the `gpudirect` attribute to the vendor's DRA devices."""
    verdicts = {str(path.accelerator.address): path.verdict for path in diagnosis.paths}
    devices = (
        replace(each, attributes={**each.attributes, "gpudirect": verdicts[each.address]})
        if each.address in verdicts and "profile" not in each.attributes  # not for MIG instances
        else each
        for each in state.claimable
    )
    return replace(state, claimable=tuple(devices))


def claims_of(vendor: str, memory: Memory) -> list[Claim]:
    return claims_on(vendor, [at for at, card in memory.cards.items() if card.vendor == vendor], memory)


def claims_on(vendor: str, cards: Collection[str], memory: Memory) -> list[Claim]:
    """The prepared claims that hold any part of these cards, including partitions of an earlier layout."""
    return [
        claim
        for claim in memory.claims.values()
        if any(is_of(name, vendor, address) for name in claim.devices for address in cards)
    ]


def objection(
    claim: Claim, others: Mapping[str, Claim], devices: Mapping[str, Claimable], *, known: bool
) -> str | None:
    """Why a claim cannot be prepared now, or None. A `known` claim keeps its devices if the mode changes."""
    for name in claim.devices:
        if (device := devices.get(name)) is None:
            return f"{name} is not offered to claims on this node"
        if device.trouble and (is_lost(device) or not claim.observes):
            return f"{name} is not usable: {device.trouble}"
        if not (device.offered or known or claim.observes):
            return f"{name} is not offered to claims now; `accelnode status` says why"
        for other in others.values():
            if name in other.devices and not (claim.observes or other.observes):
                return f"{name} is still held by the claim {other.namespace}/{other.name}"
    return None


def claim_spec(claims: Mapping[str, Claim], vendors: Sequence[VendorState]) -> CdiSpec | None:
    """The CDI spec that sets each claim's environment variables.

    Each claim lists the devices of all its pod's claims, since a container gets one value per variable.
    """
    by_pod: dict[str, set[str]] = defaultdict(set)
    for claim in claims.values():
        for pod in claim.pods:
            by_pod[pod].update(claim.devices)
    devices = []
    for uid, claim in sorted(claims.items()):
        env = _environment(set(claim.devices).union(*(by_pod[pod] for pod in claim.pods)), vendors)
        devices.append(CdiDevice((uid,), (), whole=False, env={"ACCELNODE_CLAIM": claim.name, **env}))
    return CdiSpec(CLAIM_KIND, tuple(devices)) if devices else None


def _environment(names: set[str], vendors: Sequence[VendorState]) -> dict[str, str]:
    parts, nics = list[Mapping[str, str]](), set[str]()
    for vendor in vendors:
        held = [device for device in vendor.claimable if device.name in names]
        parts += (device.env for device in held)
        has_all = len(held) == len(vendor.claimable) and {d.address for d in held} == on_host(vendor)
        parts += (device.partial_env for device in held if not has_all)
        nics.update(nic for device in held for nic in device.rdma_devices)
    # The first = makes NCCL match whole names: mlx5_1 would otherwise match mlx5_10.
    return joined(parts) | ({"NCCL_IB_HCA": "=" + ",".join(sorted(nics))} if nics else {})
