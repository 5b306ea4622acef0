"""Device nodes: which ones a card needs, and whether they are what the kernel now expects."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from probes.kernel import Kernel
from probes.profile import Node
from probes.recording import NOT_A_DEVICE
from probes.root import HostRoot

Number = tuple[int, int]

_SAFE_NAME = re.compile(r"(?a)\w[-\w.:+@]*(/\w[-\w.:+@]*)*")
_SEARCH_DEPTH = 3
# Children of a PCI function that are buses or kernel bookkeeping, and never the card's own interface.
_NOT_OURS = re.compile(r"power|link|msi_irqs|i2c-.*|vfio-dev|[0-9a-f]{4,}:.*")


class DeviceNode(Struct, frozen=True):
    path: str
    required: bool
    present: bool | None  # None: /dev cannot be read
    number: Number | None = None  # None for a snapshot's empty file
    expected: Number | None = None
    creatable: bool = False
    linked: bool = True  # from /dev/char, which runc needs under systemd's cgroups
    container_path: str | None = None  # if it is not `path`
    unserved: str | None = None  # why the driver has no such device, whatever /dev holds

    @property
    def stale(self) -> bool:
        return self.number is not None and self.expected is not None and self.number != self.expected

    @property
    def usable(self) -> bool:
        return bool(self.present) and not (self.stale or self.unserved)


def listed_nodes(
    function: HostRoot, kernel: Kernel, nodes: Iterable[Node], minor: int | None = None
) -> Iterator[DeviceNode]:
    """The nodes that a profile lists. One whose name cannot be worked out keeps its braces."""
    for node in nodes:
        path = node.path if minor is None else node.path.replace("{minor}", str(minor))
        if "*" in path:
            yield from _matching(function, path, node.required)
            continue
        entries = _sysfs_entries(function, node.sysfs) if node.sysfs else []
        for entry in entries:
            name = os.path.basename(entry)
            if _SAFE_NAME.fullmatch(name):
                number = _parse_number(function.text(f"{entry}/dev"))
                yield _inspect(function, path.replace("{name}", name), node.required, number)
        if entries or (node.sysfs and not node.required):
            continue
        major = next((kernel.majors[name] for name in node.majors if name in kernel.majors), None)
        own_minor = minor if node.minor is None else node.minor
        if major is None or own_minor is None:
            yield _inspect(function, path, node.required, None)
        else:
            yield _inspect(function, path, node.required, (major, own_minor), creatable=True)


def shared_nodes(host: HostRoot, kernel: Kernel, nodes: Iterable[Node]) -> tuple[DeviceNode, ...]:
    """The shared nodes. A usable one with a `container_path` displaces the host's node of that path."""
    found = [
        replace(each, container_path=node.container_path)
        for node in nodes
        for each in listed_nodes(host, kernel, [node])
    ]
    taken = {node.container_path for node in found if node.usable}
    return tuple(node for node in found if node.container_path or node.path not in taken)


def _matching(host: HostRoot, pattern: str, required: bool) -> list[DeviceNode]:
    paths = (path for path in host.glob(pattern) if _SAFE_NAME.fullmatch(path.removeprefix("/dev/")))
    found = [node for path in paths if (node := _inspect(host, path, required, None)).present]
    return found or [_inspect(host, pattern, required, None)] * required


def _sysfs_entries(function: HostRoot, pattern: str) -> list[str]:
    """Matches of `pattern` below the function, or else the /sys/class entries of its RDMA devices."""
    entries, rdma_devices = function.glob(pattern), function.names("infiniband")
    if entries or not rdma_devices:
        return entries
    return [
        each
        for each in function.glob(f"/sys/class/{pattern}")
        if function.text(f"{each}/ibdev") in rdma_devices
    ]


def discovered_nodes(directory: HostRoot, depth: int = _SEARCH_DEPTH) -> Iterator[DeviceNode]:
    """The nodes that a driver registered below a PCI function, whatever it called them."""
    for name in directory.names() or ():
        found = directory.stat(name, follow=False)
        if found is None or not stat.S_ISDIR(found.st_mode) or _NOT_OURS.fullmatch(name):
            continue
        child = directory.at(name)
        number = _parse_number(child.text("dev"))
        # Without DEVNAME the kernel names the node after the directory, with ! for /.
        device_name = child.fields("uevent", "=").get("DEVNAME") or (name.replace("!", "/") if number else "")
        if _SAFE_NAME.fullmatch(device_name):
            yield _inspect(directory, f"/dev/{device_name}", True, number)
        if depth > 1:
            yield from discovered_nodes(child, depth - 1)


def char_link(number: Number) -> str:
    return f"/dev/char/{number[0]}:{number[1]}"


def _inspect(
    host: HostRoot, path: str, required: bool, expected: Number | None, *, creatable: bool = False
) -> DeviceNode:
    found = host.stat(path)
    if found is None:
        return DeviceNode(path, required, False if host.exists("/dev") else None, None, expected, creatable)
    number: Number | None = os.major(found.st_rdev), os.minor(found.st_rdev)
    if not stat.S_ISCHR(found.st_mode):
        # In a snapshot a file stands for the node. Otherwise it is debris, as from mounting a missing node.
        text = None if host.live else host.text(path)
        if text is None or text == NOT_A_DEVICE:
            return DeviceNode(path, required, False, None, expected, creatable)
        number = _parse_number(text)
    linked = number is None or host.exists(char_link(number))
    return DeviceNode(path, required, True, number, expected, creatable, linked)


def _parse_number(text: str | None) -> Number | None:
    found = re.fullmatch(r"([0-9]{1,4}):([0-9]{1,7})", text or "")
    return (int(found[1]), int(found[2])) if found else None
