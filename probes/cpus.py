"""The host's CPUs, and those that are near a card."""

from __future__ import annotations

import re
from collections import defaultdict

from probes.pci import PciFunction
from probes.root import HostRoot

Socket = list[frozenset[int]]  # its cores, each with its CPUs

_MOST_CPUS = 8192  # the kernel's own limit
_CPUS = "/sys/devices/system/cpu"


def parse_cpu_list(text: str | None) -> frozenset[int]:
    """Parses a kernel CPU list, such as `0-3,8`. Empty for malformed text."""
    cpus: set[int] = set()
    end = 0
    for part in (text or "").split(",", _MOST_CPUS):
        found = re.fullmatch(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", part)
        if not found or not end <= int(found[1]) <= int(found[2] or found[1]):
            return frozenset()
        end = int(found[2] or found[1]) + 1
        cpus.update(range(int(found[1]), end))
    return frozenset(cpus)


def cpus_near(host: HostRoot, function: PciFunction, numa_node: int | None) -> frozenset[int]:
    """The card's local CPUs, or empty if unknown. In a VM, `numa_node` may come from a topology file."""
    own = None if numa_node is None else host.text(f"/sys/devices/system/node/node{numa_node}/cpulist")
    return parse_cpu_list(own or host.text(f"{function.path}/local_cpulist"))


def read_sockets(host: HostRoot) -> list[Socket]:
    """The CPU sockets, ordered by their first CPUs as in hwloc. Offline CPUs show no topology."""
    cpus = host.at(_CPUS)
    numbers = sorted(int(name[3:]) for name in cpus.names() or () if re.fullmatch("cpu[0-9]{1,4}", name))
    files = "physical_package_id", "thread_siblings_list", "core_id"
    sockets: dict[str, dict[str | None, set[int]]] = defaultdict(lambda: defaultdict(set))
    for number in numbers:
        package, siblings, core = cpus.at(f"cpu{number}/topology").texts(files)
        if package is not None and (siblings or core):
            sockets[package][siblings or core].add(number)
    return [list(map(frozenset, cores.values())) for cores in sockets.values()]
