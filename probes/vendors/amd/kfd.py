"""The KFD topology: amdgpu's list of the GPUs and partitions that can compute."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from pathlib import PurePath

from msgspec import Struct

from probes.kernel_files import NoAnswerError
from probes.pci import PciAddress
from probes.root import HostRoot, text_of
from probes.unknown import NotRead, Unknown, Unsupported

NODES = "/sys/class/kfd/kfd/topology/nodes"
_PLATFORM = "/sys/devices/platform"
_PROPERTY = re.compile(r"(?m)^(\w+) ([0-9]{1,20})$")
_RENDER_NODE = re.compile(r"renderD([0-9]{1,7})")
_SERIAL = re.compile(rb"(?m)^unique_id .*\n?")
_PAGE_BYTES = 4096
_LARGEST_PCI_ID = 0xFFFF


class KfdNode(Struct, frozen=True):
    number: int
    render_minor: int
    domain: int | None  # old kernels do not give it
    location: int  # bus << 8 | device << 3 | function, with a partition's number or-ed into the function
    hive: int | None  # shared by the cards that XGMI joins
    simds: int
    simds_per_cu: int
    target: int  # 90402 is gfx942

    @property
    def address(self) -> PciAddress:
        """The PCI address. Valid only for a card's first node."""
        return PciAddress(self.domain or 0, self.location >> 8, self.location >> 3 & 31, self.location & 7)

    def is_in_slot(self, address: PciAddress) -> bool:
        in_domain = self.domain in (None, address.domain)
        return in_domain and self.location >> 3 == address.bus << 5 | address.device


class KfdTopology(Struct, frozen=True):
    nodes: tuple[KfdNode, ...] = ()  # without the CPUs, by render minor
    unreadable: Mapping[int, str] = {}  # a node's number -> why
    # Render minor -> the platform device that has it. A device that no KFD node refers to is unused.
    platform_devices: Mapping[int, str] = {}

    def peers(self, first: KfdNode) -> list[PciAddress]:
        """The other cards of the hive."""
        return sorted(
            node.address
            for node in (self.nodes if first.hive else ())
            if node.hive == first.hive and node != first and node.render_minor not in self.platform_devices
        )


def parse_properties(text: str | None) -> dict[str, int]:
    return {key: int(value) for key, value in _PROPERTY.findall(text or "")}


def parse_node(number: int, text: str | None) -> KfdNode | None:
    """None for a CPU. An MI300A's CPU cores have a node of their own, but older APUs share the GPU's."""
    found = parse_properties(text)
    if not (found.get("simd_count") and found.get("drm_render_minor")):
        return None
    hive = found.get("hive_id", 0)
    return KfdNode(
        number=number,
        render_minor=found["drm_render_minor"],
        domain=found.get("domain"),
        location=found.get("location_id", 0) & _LARGEST_PCI_ID,
        # A partitioned card without XGMI gets its PCI id for a hive, which repeats in each domain.
        hive=hive if hive > _LARGEST_PCI_ID else None,
        simds=found["simd_count"],
        simds_per_cu=found.get("simd_per_cu", 0),
        target=found.get("gfx_target_version", 0),
    )


def render_minors(directory: HostRoot, pattern: str) -> dict[int, str]:
    """Render minor -> device path, for the devices that match `pattern`."""
    paths = (PurePath(path) for path in directory.glob(f"{pattern}/drm/renderD*"))
    return {
        int(found[1]): str(path.parents[1]) for path in paths if (found := _RENDER_NODE.fullmatch(path.name))
    }


def _properties(directory: HostRoot, names: list[str]) -> list[bytes | Unknown]:
    paths = [f"{name}/properties" for name in names]
    if not directory.recording:
        try:
            return directory.contents(paths)
        except NoAnswerError as error:  # a file that blocks should affect only its own card
            stuck = PurePath(error.path).parent.name
            if stuck not in names:
                raise
            rest = iter(_properties(directory, [name for name in names if name != stuck]))
            return [NotRead() if name == stuck else next(rest) for name in names]
    # `unique_id` is the chip's serial number, which a snapshot does not need.
    return [
        directory.examine(path, lambda file: _SERIAL.sub(b"", file.read(_PAGE_BYTES)), _PAGE_BYTES)
        for path in paths
    ]


def read_topology(host: HostRoot) -> KfdTopology:
    directory = host.at(NODES)
    names = [name for name in directory.names() or () if re.fullmatch("[0-9]{1,9}", name)]
    nodes, unreadable = [], {}
    for name, content in zip(names, _properties(directory, names), strict=True):
        if isinstance(content, bytes):
            nodes.append(parse_node(int(name), text_of(content)))
        elif not isinstance(content, Unsupported):  # EPERM, where a device cgroup denies its render node
            unreadable[int(name)] = content.why or "no answer"
    gpus = sorted(filter(None, nodes), key=lambda node: node.render_minor)
    return KfdTopology(tuple(gpus), unreadable, render_minors(host, f"{_PLATFORM}/amdgpu_xcp*"))


def nodes_of(
    topology: KfdTopology, address: PciAddress, own: Collection[int], others: Collection[int]
) -> list[KfdNode]:
    """A card's nodes: the one with its `own` render minor, and then its further partitions.

    The location cannot tell a partition from another function of the slot. The driver numbers a card's render
    nodes in a row, so the list ends at the first that one of the `others` has.
    """
    found: list[KfdNode] = []
    for node in (each for each in topology.nodes if each.is_in_slot(address)):
        if found and node.render_minor in others:
            break
        if found or node.render_minor in own:
            found.append(node)
    return found


def memory_bytes(host: HostRoot, node: KfdNode) -> int | None:
    bank = parse_properties(host.text(f"{NODES}/{node.number}/mem_banks/0/properties"))
    return bank.get("size_in_bytes") or None
