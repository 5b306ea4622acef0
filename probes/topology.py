"""Distances between cards, and which NIC each accelerator should use. Does no I/O."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from enum import IntEnum
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from probes.facts import Device, HostFacts
from probes.nccl_topology import StatedPlace
from probes.other_nics import OtherNic
from probes.pci import PciAddress
from probes.pcie import Port, Route


class Distance(IntEnum):
    PIX = 0  # under one switch
    PXB = 1  # through several switches
    PHB = 2  # through one root complex
    NODE = 3  # between root complexes of a NUMA node
    SYS = 4  # between NUMA nodes, or not known to be nearer


class Place(Struct, frozen=True):
    device: Device
    route: Route
    numa_node: int | None
    root: str
    bridges: tuple[str, ...]
    stated: bool  # the place comes from a topology file
    hidden: bool  # a hypervisor shows no switch above it, whatever the hardware has
    data_direct: Place | None = None  # a NIC's second DMA function, in another part of the tree

    @property
    def switches(self) -> tuple[str, ...]:
        return self.bridges[1::2]

    @property
    def disabled(self) -> bool:
        return self.down and all(port.physical_state == "Disabled" for port in self.device.ports)

    @property
    def down(self) -> bool:
        return bool(self.device.ports) and all(port.up is False for port in self.device.ports)


class Pair(Struct, frozen=True):
    accelerator: Place
    nic: Place
    distance: Distance
    crosses_sockets: bool = False
    nearer: OtherNic | None = None  # an RDMA device without a profile, which a job would use instead
    data_direct: Place | None = None  # the function that shares a switch with the accelerator

    @property
    def cards(self) -> tuple[Device, Device]:
        return self.accelerator.device, self.nic.device

    @property
    def redirecting(self) -> list[str]:
        """The bridges on the way at which ACS sends traffic to the root complex."""
        return [port.address for port in self.path if port.redirects] if self.visible else []

    @property
    def visible(self) -> bool:
        """Whether the bridges and links that sysfs shows are the real ones."""
        return not any(place.stated or place.hidden for place in (self.accelerator, self.nic))

    @property
    def path(self) -> tuple[Port, ...]:
        """The bridges that traffic between the two crosses."""
        shared = _shared(self.accelerator, self.nic)
        # Traffic turns inside the last shared switch. A shared downstream port is crossed too.
        start = shared - 1 if shared % 2 else shared
        return tuple(
            dict.fromkeys((*self.accelerator.route.bridges[start:], *self.nic.route.bridges[start:]))
        )


class Topology(Struct, frozen=True):
    accelerators: tuple[Place, ...]
    nics: tuple[Place, ...]
    pairs: tuple[Pair, ...]

    @property
    def hidden(self) -> bool:
        return any(pair.accelerator.hidden for pair in self.pairs)

    def pair_of(self, accelerator: Device) -> Pair | None:
        return next((p for p in self.pairs if p.accelerator.device.address == accelerator.address), None)


def _shared(a: Place, b: Place | OtherNic) -> int:
    """How many bridges are above both. In a tree, two paths that have parted never meet again."""
    return len(set(a.bridges) & set(b.bridges)) if a.root == b.root else 0


def distance(a: Place, b: Place) -> Distance:
    """The PCIe distance. A NIC is as near to an accelerator as its Data Direct function is."""
    if a.data_direct and b.device.role == "accelerator":
        a, b = b, a
    if b.data_direct and a.device.role == "accelerator":
        return min(_distance(a, b), _distance(a, b.data_direct))
    return _distance(a, b)


def _distance(a: Place, b: Place | OtherNic) -> Distance:
    if shared := _shared(a, b):
        return Distance.PIX if max(len(a.bridges), len(b.bridges)) <= shared + 1 else Distance.PXB
    if a.root == b.root:
        return Distance.PHB
    return Distance.NODE if a.numa_node is not None and a.numa_node == b.numa_node else Distance.SYS


def work_out(facts: HostFacts, stated: Mapping[PciAddress, StatedPlace]) -> Topology:
    cards = sorted((card for vendor in facts.vendors for card in vendor.cards), key=lambda card: card.address)
    places = [_place(facts, card, stated.get(card.address)) for card in cards]
    accelerators = tuple(place for place in places if place.device.role == "accelerator")
    functions = [
        _place(facts, each, stated.get(each.address))
        for vendor in facts.vendors
        for each in vendor.devices
        if each.role == "data-direct" and each.address in facts.routes
    ]
    tied = {place.device.vpd_digest: place for place in functions if place.device.vpd_digest}
    nics = tuple(
        replace(place, data_direct=tied.get(place.device.vpd_digest))
        for place in places
        if place.device.role == "nic"
    )
    # The members of a bond have one RDMA device between them. Before the driver loads, no NIC has any.
    usable = [nic for nic in nics if nic.device.rdma_devices] or nics
    # A port that is switched off is not meant to be used, however near it is.
    usable = [nic for nic in usable if not nic.disabled] or usable
    needy = [each for each in accelerators if not facts.profile_of(each.device).gpudirect.own_ports]
    chosen = assign(_costs(needy, usable)) if usable else ()
    pairs = (_pair(facts, a, usable[n], functions) for a, n in zip(needy, chosen, strict=False))
    return Topology(accelerators, nics, tuple(pairs))


def _pair(facts: HostFacts, accelerator: Place, nic: Place, functions: Sequence[Place]) -> Pair:
    apart = distance(accelerator, nic)
    return Pair(
        accelerator,
        nic,
        apart,
        crosses_sockets=apart == Distance.SYS and _on_two_sockets(accelerator, nic, facts.platform.sockets),
        nearer=_nearer(accelerator, nic, apart, facts.other_nics),
        data_direct=next((each for each in functions if _shared(accelerator, each)), None),
    )


def shares_a_switch(accelerator: Place, nic: OtherNic) -> bool:
    return _distance(accelerator, nic) <= Distance.PXB


def _on_two_sockets(a: Place, b: Place, sockets: Mapping[int, int]) -> bool:
    """Whether two places on different NUMA nodes are also on different sockets, which may span nodes."""
    if a.hidden or b.hidden or a.numa_node is None or b.numa_node is None:
        return False
    return a.numa_node not in sockets or sockets[a.numa_node] != sockets.get(b.numa_node)


def _nearer(accelerator: Place, nic: Place, apart: Distance, others: Sequence[OtherNic]) -> OtherNic | None:
    """The NIC without a profile that a job would use in place of `nic`, if any.

    Many on-board Ethernet ports can do RDMA too, so it takes a shared switch to beat a NIC that works.
    """
    working = (each for each in others if not each.down)
    other = min(working, key=lambda each: _distance(accelerator, each), default=None)
    if other is None:
        return None
    its = _distance(accelerator, other)
    return other if (its <= apart if nic.down else its < apart and its <= Distance.PXB) else None


def _place(facts: HostFacts, card: Device, stated: StatedPlace | None) -> Place:
    route = facts.routes[card.address]
    if stated:
        # The file has one element for a switch. Give each its upstream port and a downstream one.
        below = (*stated.switches, str(card.address))
        bridges = [name for each in below for name in (f"to {each}", each)][:-1]
        return Place(card, route, stated.numa_node, f"cpu{stated.numa_node}", tuple(bridges), True, False)
    numa_node = card.function.numa_node
    if numa_node is None and facts.platform.numa_nodes == 1:
        numa_node = 0
    hidden = not route.bridges or (facts.platform.virtual and len(route.bridges) == 1)
    return Place(
        card, route, numa_node, route.root, tuple(port.address for port in route.bridges), False, hidden
    )


Costs = tuple[tuple[tuple[int, ...], ...], ...]  # by accelerator, then NIC
_SHARING = 2  # the index of the cost of sharing a NIC, in the tuples from `_costs`
_SCALE = 1 << 40  # larger than the total of any one cost


def _costs(accelerators: Sequence[Place], nics: Sequence[Place]) -> Costs:
    def bandwidth(nic: Place) -> int:
        rate = nic.route.card.current or nic.route.card.best
        return round(rate.speed * rate.width) if rate else 0

    return tuple(
        tuple(
            (
                distance(accelerator, nic),
                nic.down,
                0,
                -bandwidth(nic),
                len(accelerator.bridges) + len(nic.bridges) - 2 * _shared(accelerator, nic),
                (row - column) ** 2,  # all else being equal, pair them in bus order
            )
            for column, nic in enumerate(nics)
        )
        for row, accelerator in enumerate(accelerators)
    )


@lru_cache(maxsize=4)
def assign(costs: Costs) -> tuple[int, ...]:
    """A NIC for each accelerator, at the least total cost. Earlier costs outweigh all later ones.

    Each accelerator in turn takes the cheapest chain of moves: it takes a NIC, whose user takes
    another, and so on. That keeps the whole optimal, as in any minimum-cost flow.
    """
    weights = [
        [sum(cost * _SCALE**rank for rank, cost in enumerate(each[::-1])) for each in row] for row in costs
    ]
    chosen: list[int] = []
    for newcomer, row in enumerate(weights):
        chains = [(weight, {newcomer: nic}) for nic, weight in enumerate(row)]
        improved = True
        while improved:
            improved = False
            for user, held in enumerate(chosen):
                for nic, weight in enumerate(weights[user]):
                    total = chains[held][0] - weights[user][held] + weight
                    if total < chains[nic][0]:
                        chains[nic], improved = (total, chains[held][1] | {user: nic}), True
        users, sharing = Counter(chosen), _SCALE ** (len(costs[0][0]) - 1 - _SHARING)
        _, last = min((total + users[nic] * sharing, nic) for nic, (total, _) in enumerate(chains))
        chosen = [chains[last][1].get(user, held) for user, held in enumerate([*chosen, last])]
    return tuple(chosen)
