"""Works out NCCL_IB_HCA and NCCL's topology file for this host. No I/O."""

from __future__ import annotations

import re
from collections.abc import Iterator

from msgspec.structs import replace

from probes.nccl_topology import StatedPlace, format_topology
from probes.pci import PciAddress
from probes.pcie import Port
from probes.rdma import NAME_PATTERN
from probes.topology import Distance, Pair, Place, Topology, distance

_BRIDGE_CLASS = "0x060400"


def ib_hca(topology: Topology) -> str | None:
    """NCCL_IB_HCA: the ports that serve an accelerator. The leading = makes NCCL match whole names."""
    pairs = [replace(pair, nic=nic) for pair in topology.pairs for nic in (pair.nic, *_twins(pair, topology))]
    ports = dict.fromkeys(port for pair in pairs for port in _ports(pair))
    named = [port for port in ports if re.fullmatch(rf"{NAME_PATTERN}(:[0-9]+)?", port)]
    return "=" + ",".join(named) if named else None


def passed_over(topology: Topology) -> Iterator[Place]:
    """NICs that might serve an accelerator if their ports were up."""
    paired = {pair.nic.device.address for pair in topology.pairs}
    for nic in (each for each in topology.nics if each.down and each.device.address not in paired):
        if any(
            distance(pair.accelerator, nic) <= min(pair.distance, Distance.PXB) for pair in topology.pairs
        ):
            yield nic


def _twins(pair: Pair, topology: Topology) -> Iterator[Place]:
    """More NICs of the same kind and rate under the accelerator's own switch, such as a second function."""

    def kind(nic: Place) -> object:
        return nic.device.function.device_id, [(port.link_layer, port.gigabits) for port in nic.device.ports]

    for nic in topology.nics if any(port.gigabits for port in pair.nic.device.ports) else ():
        if kind(nic) == kind(pair.nic) and distance(pair.accelerator, nic) == Distance.PIX:
            yield nic


def _ports(pair: Pair) -> Iterator[str]:
    """The NIC's ports that are not down. If all are down, all stay, as nccl.conf outlasts a loose cable."""
    nic = pair.nic.device
    if pair.nearer or not nic.ports:
        yield from [pair.nearer.name] if pair.nearer else nic.rdma_devices
        return
    for port in nic.ports:
        if port.link_layer not in (None, "Ethernet", "InfiniBand"):  # NCCL reaches it through a plugin
            continue
        if port.up is not False or pair.nic.down:
            yield f"{port.device}:{port.number}"


def topology_file(topology: Topology) -> str:
    """NCCL's topology XML. As in NCCL's own files, a switch is represented by its upstream port."""
    places: dict[PciAddress, StatedPlace] = {}
    attributes: dict[PciAddress, dict[str, str]] = {}
    for place in sorted((*topology.accelerators, *topology.nics), key=lambda each: each.device.address):
        above: tuple[str, ...] = ()
        for port in (*place.route.bridges[1::2], place.route.card):
            address = PciAddress.parse(port.address) or place.device.address
            kind = f"0x{place.device.function.class_code}" if port is place.route.card else _BRIDGE_CLASS
            places.setdefault(address, StatedPlace(-1 if place.numa_node is None else place.numa_node, above))
            attributes[address] = {"class": kind, **_link(port)}
            above = (*above, str(address))
    return format_topology(places, attributes)


def _link(port: Port) -> dict[str, str]:
    """A port's link attributes. NCCL reads any other spelling of the speed as PCIe 3."""
    best = port.best
    return {"link_speed": f"{best.speed:.1f} GT/s PCIe", "link_width": str(best.width)} if best else {}
