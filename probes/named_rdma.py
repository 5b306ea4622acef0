"""RDMA devices that a setting names and no profile covers. Soft-RoCE, for one, has no PCI function."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec import Struct

from probes.kernel import Kernel
from probes.nodes import DeviceNode, listed_nodes
from probes.profile import Node
from probes.rdma import RDMA_DEVICES
from probes.root import HostRoot

_CONNECTION_MANAGER = Node("/dev/infiniband/rdma_cm", required=False)


class NamedRdmaDevice(Struct, frozen=True):
    name: str
    nodes: tuple[DeviceNode, ...]  # its verbs node, if it has one, and then the connection manager's

    @property
    def usable_nodes(self) -> tuple[str, ...]:
        """The paths of the usable nodes. Empty unless the verbs node is usable."""
        works = bool(self.nodes) and self.nodes[0].usable
        return tuple(node.path for node in self.nodes if works and node.usable)


def read_named_devices(host: HostRoot, kernel: Kernel, names: Iterable[str]) -> tuple[NamedRdmaDevice, ...]:
    """The devices among `names` that exist."""
    return tuple(_read(host, kernel, name) for name in names if host.exists(f"{RDMA_DEVICES}/{name}"))


def _read(host: HostRoot, kernel: Kernel, name: str) -> NamedRdmaDevice:
    classes = host.at("/sys/class")
    entries = classes.glob("infiniband_verbs/uverbs*")
    own = [
        Node("/dev/infiniband/{name}", sysfs=each)
        for each in entries
        if classes.text(f"{each}/ibdev") == name
    ]
    nodes = listed_nodes(classes, kernel, [*own, _CONNECTION_MANAGER] if own else ())
    return NamedRdmaDevice(name, tuple(nodes))
