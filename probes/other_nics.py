"""RDMA devices that no profile covers, such as Intel's. Only their place and their state are known."""

from __future__ import annotations

import os
from collections.abc import Container, Iterator
from typing import BinaryIO

from msgspec import Struct

from probes.pci import PciAddress
from probes.pcie import bridge_paths, root_complex
from probes.rdma import RDMA_DEVICES, read_ports
from probes.root import HostRoot, parse_integer

# These run in software over any interface. Older kernels show them below its PCI function.
_SOFT_NAMES = ("rxe", "siw")
_SOFT_DESCRIPTIONS = (b"rxe", b"Software iWARP stack")


class OtherNic(Struct, frozen=True):
    name: str
    address: PciAddress
    driver: str | None
    root: str
    bridges: tuple[str, ...]
    numa_node: int | None
    down: bool
    ids: tuple[str, ...] = ()  # its PCI vendor, class and device, if they can be read
    gigabits: float = 0.0  # Gb/s of its fastest port that is up


def read_other_nics(
    host: HostRoot, known_names: Container[str], known_functions: Container[PciAddress]
) -> tuple[OtherNic, ...]:
    names = (name for name in host.names(RDMA_DEVICES) or () if name not in known_names)
    return tuple(nic for name in names for nic in _read(host, name, known_functions))


def _read(host: HostRoot, name: str, known_functions: Container[PciAddress]) -> Iterator[OtherNic]:
    device = host.at(f"{RDMA_DEVICES}/{name}")
    *above, path = bridge_paths(device.path) or ("",)
    address = PciAddress.parse(os.path.basename(path))
    if address is None or address in known_functions or name.startswith(_SOFT_NAMES):
        return
    function = host.inside(path)
    if function.link("physfn") or device.excerpt("node_desc", _soft_description, 64):
        return
    node, *ids = function.texts(("numa_node", "vendor", "class", "device"))
    numa_node, ports = parse_integer(node), read_ports(host.at(RDMA_DEVICES), name)
    yield OtherNic(
        name=name,
        address=address,
        driver=function.link_name("driver"),
        root=root_complex(path, address),
        bridges=tuple(map(os.path.basename, above)),
        numa_node=numa_node if numa_node is not None and numa_node >= 0 else None,
        down=bool(ports) and all(port.up is False for port in ports),
        ids=tuple(each.removeprefix("0x") for each in ids if each) if all(ids) else (),
        gigabits=max((port.gigabits or 0.0 for port in ports), default=0.0),
    )


def _soft_description(file: BinaryIO) -> bytes:
    """Keeps node_desc only for a software device. Others name the host, which snapshots must not."""
    text = file.read().strip()
    return text if text in _SOFT_DESCRIPTIONS else b""
