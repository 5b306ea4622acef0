"""The machine and its operating system."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import BinaryIO

from msgspec import Struct

from probes.root import HostRoot, parse_integer

_NODES = "/sys/devices/system/node"
# A line of /proc/cpuinfo that only this architecture has, and its name in `uname -m` or a kernel's release.
_ARCHITECTURES = {
    "Arm": (b"CPU implementer\t:", ("aarch64", "arm64")),
    "POWER": (b"cpu\t\t: POWER", ("ppc64",)),
    "RISC-V": (b"isa\t\t: rv", ("riscv",)),
    "LoongArch": (b"ISA\t\t\t: loongarch", ("loongarch",)),
}
_HYPERVISOR = b"flags\t: hypervisor"
_DESKTOP_CPU = b"model name\t: Intel(R) Core(TM)"


class Platform(Struct, frozen=True):
    machine: str | None
    os_release: Mapping[str, str]
    virtual: bool
    numa_nodes: int | None
    architecture: str = "x86"  # unless the host shows another
    sockets: Mapping[int, int] = {}  # by NUMA node, where it has CPUs and there are several
    desktop_cpu: bool = False  # an Intel desktop CPU, whose root complex may not pass reads between its ports

    @property
    def distribution(self) -> str | None:
        return self.os_release.get("ID")


def read_platform(host: HostRoot) -> Platform:
    os_release = host.fields("/etc/os-release", "=")
    machine = host.text("/sys/class/dmi/id/product_name")
    cpu = host.excerpt("/proc/cpuinfo", _cpu_marks) or b""
    nodes = host.names(_NODES, "node[0-9]*") or []
    return Platform(
        machine=machine,
        os_release={key: os_release[key].strip("\"'") for key in ("ID", "VERSION_ID") if key in os_release},
        virtual=_HYPERVISOR in cpu or "Virtual Machine" in (machine or ""),  # only x86 has the flag
        numa_nodes=len(nodes) or None,
        architecture=_architecture(host, cpu),
        sockets=_sockets(host, nodes) if len(nodes) > 1 else {},
        desktop_cpu=_DESKTOP_CPU in cpu,
    )


def _cpu_marks(file: BinaryIO) -> bytes:
    # The first processor is enough, and the kernel samples the clock of each one that it prints.
    text = file.read(4096)
    words = b" ".join(text.split())
    marks = [mark for mark, _ in _ARCHITECTURES.values() if b" ".join(mark.split()) in words]
    marks += [_HYPERVISOR] * (b"hypervisor" in text.split())
    marks += [_DESKTOP_CPU] * bool(re.search(rb"Intel\(R\) (Core|Pentium|Celeron)", text))
    return b"".join(mark + b"\n" for mark in marks)


def _architecture(host: HostRoot, cpu: bytes) -> str:
    kernel = " ".join(filter(None, host.at("/proc/sys/kernel").texts(("arch", "osrelease"))))
    shown = (
        name
        for name, (mark, words) in _ARCHITECTURES.items()
        if mark in cpu or any(w in kernel for w in words)
    )
    return next(shown, "x86")


def _sockets(host: HostRoot, nodes: list[str]) -> dict[int, int]:
    lists = zip(nodes, host.at(_NODES).texts([f"{node}/cpulist" for node in nodes]), strict=True)
    first = {node: cpu[0] for node, text in lists if (cpu := re.match("[0-9]+", text or ""))}
    files = [f"cpu{cpu}/topology/physical_package_id" for cpu in first.values()]
    numbers = zip(first, host.at("/sys/devices/system/cpu").texts(files), strict=True)
    found = ((parse_integer(node.removeprefix("node")), parse_integer(text)) for node, text in numbers)
    return {node: socket for node, socket in found if node is not None and socket is not None and socket >= 0}
