"""What to offer the kubelet of RDMA NICs: pools that pods share, and virtual functions that they own."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from agent.allocation.offer import Offer, OfferedDevice, environment, joined
from agent.configuration.rdma_pools import RdmaConfig, Selectors, SharedPool
from agent.decide.delivery import by_mounts
from agent.decide.ids import variables_of
from agent.decide.offers import OfferGroup, address_variable, make_offer, socket_name
from agent.persistence.memory import Card
from agent.state import VendorState
from modules.reasons import Reason
from modules.verdict import Verdict, failed
from probes.facts import Device, HostFacts, VendorFacts
from probes.named_rdma import NamedRdmaDevice
from probes.profile import Resource

# The limit for all shared pools together. One pool has 10,000 at most, far below the kubelet's list limit.
MAX_POOL_REPLICAS = 100_000
# Pool slots are unhealthy for these reasons, since a pod that started now would never get that vendor's NICs.
_DRIVER_PENDING: tuple[Reason, ...] = ("loading", "settling", "reloading", "installer-at-work")
NO_VENDOR = "rdma"  # used as the vendor's name for RDMA devices that no profile covers


class NicVendor(NamedTuple):
    facts: VendorFacts
    state: VendorState
    resource: Resource | None  # as configured


class _Member(NamedTuple):
    vendor: NicVendor
    nic: Device
    works: bool
    parent: Device | None = None  # of a virtual function

    @property
    def nodes(self) -> tuple[str, ...]:
        return tuple(node.path for node in self.nic.nodes if node.usable)

    @property
    def variables(self) -> dict[str, str]:
        return variables_of(self.nic, Card(self.nic.vendor))


class Pool(NamedTuple):
    group: OfferGroup
    vendors: tuple[str, ...]  # the vendors that have NICs in the pool
    addresses: frozenset[str]


def pools_of(
    vendors: Sequence[NicVendor], config: RdmaConfig, named: Sequence[NamedRdmaDevice] = ()
) -> Iterator[Pool]:
    """Yields the pools of exclusive virtual functions, then the shared pools, across all these vendors."""
    members = [member for vendor in vendors for member in _members(vendor)]
    free = {each.nic.address: each for each in members if each.parent}
    owned: dict[str, list[_Member]] = {}
    for sriov in config.sriov:
        taken = [each for each in free.values() if sriov.selectors.select(each.nic, each.parent)]
        owned[sriov.resource_name] = [free.pop(each.nic.address) for each in taken]
    for each in list(free.values()):
        usual, chosen = each.vendor.resource, any(_is_in(pool, each) for pool in config.pools)
        if usual and not chosen and (name := usual.name_for(each.nic.function.device_id)):
            owned.setdefault(name, []).append(free.pop(each.nic.address))
    yield from (_owned(name, some) for name, some in owned.items() if some)

    members = [each for each in members if not each.parent or each.nic.address in free]
    listed = 0
    for pool, some, makers in _shared(vendors, members, config):
        name, listed = pool.resource_name, listed + pool.replicas
        sockets = (
            socket for each in makers if (r := each.resource) and r.pooled for socket in r.rival_sockets
        )
        resource = Resource(name, pooled=True, aliases=(name,), rival_sockets=tuple(sockets))
        excess = _too_many() if listed > MAX_POOL_REPLICAS else None
        slots = () if excess else _slots(some, pool.replicas, _named_nodes(pool, named))
        if any(each.state.components["driver"].because(*_DRIVER_PENDING) for each in makers):
            slots = [replace(slot, healthy=False) for slot in slots]
        yield _pool(resource, makers, some, slots, excess)


def beside_pools(
    whole: OfferGroup, vendor: VendorFacts, pools: Sequence[Pool], config: RdmaConfig
) -> list[OfferGroup]:
    """The vendor's offers of whole NICs, without the NICs and resource names that pools have taken."""
    names = {pool.group.resource.name for pool in pools}
    names |= {pool.resource_name for pool in config.pools} | {pool.resource_name for pool in config.sriov}
    pooled, offers = {address for pool in pools for address in pool.addresses}, []
    own = {str(card.address) for card in vendor.cards}
    for offer in (each for each in whole.offers if each.resource not in names):
        devices = {name: each for name, each in offer.devices.items() if each.card not in pooled}
        offers += [replace(offer, devices=devices)] if devices or not (pooled & own) else []
    aliases = tuple(alias for alias in whole.resource.aliases if alias not in names)
    return [OfferGroup(replace(whole.resource, aliases=aliases), offers, whole.trouble)] if offers else []


def nic_groups(
    vendor: VendorFacts,
    state: VendorState,
    usual: Resource,
    config: RdmaConfig,
    named: Sequence[NamedRdmaDevice] = (),
) -> Iterator[OfferGroup]:
    """The pools' offer groups for a single NIC vendor. Kept for the released API."""
    return (pool.group for pool in pools_of([NicVendor(vendor, state, usual)], config, named))


def _members(vendor: NicVendor) -> Iterator[_Member]:
    nics = {each.device.address: each for each in vendor.state.devices if each.device.role == "nic"}
    for each in nics.values():
        nic, up = each.device, each.device.function.physical_function
        if nic.managed:
            yield _Member(vendor, nic, each.verdict.state == "ready")
        elif up in nics and not (nic.reserved or nic.excluded):
            # A virtual function has no verdict of its own: it works if it is bound and its parent works.
            works = vendor.facts.loaded and nics[up].verdict.done and nic.function.driver is not None
            yield _Member(vendor, nic, works, nics[up].device)


def _is_in(pool: SharedPool, member: _Member) -> bool:
    selectors = pool.selectors
    if member.vendor.facts.profile.rdma.named_only and selectors == Selectors():
        return False
    return selectors.select(member.nic, member.parent) and (
        not member.parent or selectors.single_out(member.nic)
    )


def _shared(
    vendors: Sequence[NicVendor], members: Sequence[_Member], config: RdmaConfig
) -> Iterator[tuple[SharedPool, list[_Member], list[NicVendor]]]:
    # One configuration serves a whole fleet, so a pool that matches nothing here is no fault.
    for pool in config.pools:
        if pool.replicas and (some := [each for each in members if _is_in(pool, each)]):
            yield pool, some, _vendors_of(some)
    usual: dict[str, list[NicVendor]] = {}
    for vendor in vendors if not config.pools else ():
        if vendor.resource and vendor.resource.pooled:
            usual.setdefault(vendor.resource.name, []).append(vendor)
    for name, makers in usual.items():
        names = {each.facts.name for each in makers}
        nics = [each for each in members if each.nic.vendor in names and not each.parent]
        yield SharedPool(name, _replicas(makers)), nics, makers


def _replicas(vendors: Sequence[NicVendor]) -> int:
    """The replicas of a default pool that vendors share: the highest configured, else the highest default."""
    pairs = ((each.resource, each.facts.profile.resource) for each in vendors)
    return max(
        (usual is None or own.replicas != usual.replicas, own.replicas) for own, usual in pairs if own
    )[1]


def _vendors_of(members: Iterable[_Member]) -> list[NicVendor]:
    return list({each.nic.vendor: each.vendor for each in members}.values())


def _owned(name: str, members: Sequence[_Member]) -> Pool:
    """A pool of virtual functions that pods get exclusively, with PCI addresses as device ids.

    Multus hands the device id to the CNI plugin, which expects an address.
    """
    devices = (
        OfferedDevice(
            *(str(each.nic.address), each.works, each.nic.function.numa_node, each.nodes, each.variables),
            env=_env([each]),
        )
        for each in members
    )
    makers = _vendors_of(members)
    own = (r for each in makers if (r := each.resource) and name in r.name_by_device.values())
    sockets = tuple(socket for resource in own for socket in resource.rival_sockets)
    return _pool(
        Resource(name, aliases=(name,), rival_sockets=sockets),
        makers,
        members,
        devices,
        env=address_variable(name),
    )


def _pool(
    resource: Resource,
    vendors: Sequence[NicVendor],
    members: Sequence[_Member],
    devices: Iterable[OfferedDevice],
    trouble: Verdict | None = None,
    env: Mapping[str, str] | None = None,
) -> Pool:
    """A pool with all its vendors' shared device nodes and files. The first vendor names its socket."""
    every = [vendor.facts for vendor in vendors]
    files = list(map(by_mounts, every))
    offer = replace(
        make_offer(every[0], resource.name, devices),
        shared_nodes=tuple(dict.fromkeys(n.path for each in every for n in each.shared_nodes if n.usable)),
        renamed={path: other for each in every for path, other in each.renamed_nodes.items()},
        mounts=tuple({mount.container_path: mount for mounts, _ in files for mount in mounts}.values()),
        env={**(env or {}), **{key: value for _, more in files for key, value in more.items()}},
    )
    return Pool(
        OfferGroup(resource, [offer], trouble),
        tuple(each.name for each in every),
        frozenset(str(each.nic.address) for each in members),
    )


def _env(members: Sequence[_Member]) -> dict[str, str]:
    """Each vendor's variables, for its own NICs."""
    return joined(
        environment(vendor.resource.env, (m.variables for m in members if m.vendor is vendor))
        for vendor in _vendors_of(members)
        if vendor.resource
    )


def named_groups(facts: HostFacts, config: RdmaConfig) -> Iterator[OfferGroup]:
    """An offer group for each pool that names RDMA devices without a profile, with only those devices."""
    listed = 0
    for pool in config.pools if facts.named_rdma else ():
        if pool.replicas and (nodes := _named_nodes(pool, facts.named_rdma)):
            name, listed = pool.resource_name, listed + pool.replicas
            excess = _too_many() if listed > MAX_POOL_REPLICAS else None
            slots = {each.id: each for each in _slots((), 0 if excess else pool.replicas, nodes)}
            offer = Offer(name, slots, name=socket_name(NO_VENDOR, name))
            yield OfferGroup(Resource(name, pooled=True, aliases=(name,)), [offer], excess)


def shares(pool: Offer, nics: Sequence[Device]) -> bool:
    """Whether a pod that uses this shared pool would get one of these NICs."""
    return any(node.path in pool.pool_nodes for nic in nics for node in nic.nodes)


def _named_nodes(pool: SharedPool, named: Sequence[NamedRdmaDevice]) -> tuple[str, ...]:
    members = (each for each in named if pool.selectors.select_by_name(each.name))
    return tuple(dict.fromkeys(node for each in members for node in each.usable_nodes))


def _too_many() -> Verdict:
    message = f"the RDMA pools have more than the limit of {MAX_POOL_REPLICAS} replicas in all"
    return failed(
        "too-many-devices", message, "Lower their replicas. The pools past the limit are not served."
    )


def _slots(members: Sequence[_Member], count: int, more: tuple[str, ...]) -> list[OfferedDevice]:
    working = [each for each in members if each.works]
    nodes, env = (*(node for each in working for node in each.nodes), *more), _env(working)
    listed = more or any(each.nic.nodes for each in members)
    return [OfferedDevice(str(n), bool(nodes), nodes=nodes, env=env) for n in range(count if listed else 0)]
