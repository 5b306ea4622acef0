"""PCI functions, from sysfs."""

from __future__ import annotations

import re
from collections.abc import Container
from typing import NamedTuple

from msgspec import Struct

from probes.root import HostRoot

DEVICES = "/sys/bus/pci/devices"

_ADDRESS = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{2}):([01][0-9a-f])(?:\.([0-7]))?")


class PciAddress(NamedTuple):
    domain: int
    bus: int
    device: int
    function: int

    @classmethod
    def parse(cls, text: str) -> PciAddress | None:
        """Any domain width: VMD has five digits, NVML eight, lspci none. Xid lines lack the function."""
        found = _ADDRESS.fullmatch(text.strip().lower())
        return cls(*(int(part or "0", 16) for part in found.groups())) if found else None

    def __str__(self) -> str:
        return f"{self.domain:04x}:{self.bus:02x}:{self.device:02x}.{self.function}"

    @property
    def slot(self) -> tuple[int, int, int]:
        return self.domain, self.bus, self.device


class PciFunction(Struct, frozen=True):
    address: PciAddress
    path: str  # below /sys/devices, which names every bridge above it
    vendor_id: str
    device_id: str | None
    class_code: str
    numa_node: int | None
    modalias: str | None
    driver: str | None
    driver_module: str | None
    driver_override: str | None
    binding: int | None  # differs each time a driver binds
    physical_function: PciAddress | None  # a guest sees none, so there a VF is an ordinary device
    total_vfs: int | None
    active_vfs: int | None


class PciBus(Struct, frozen=True):
    functions: tuple[PciFunction, ...]
    unreadable: tuple[str, ...]


class BusScanner:
    """Finds the functions of some vendors. A server has hundreds of others, which are read only once."""

    def __init__(self, host: HostRoot, vendor_ids: Container[str]) -> None:
        self._host = host
        self._vendor_ids = vendor_ids
        # Name -> inode. In sysfs, a function that comes in the place of another has a new one.
        self._others: dict[str, int] = {}

    def scan(self) -> PciBus | None:
        """None if the bus itself cannot be listed."""
        bus = self._host.at(DEVICES)
        inodes = bus.inodes()
        if inodes is None:
            return None
        functions, unreadable = [], []
        others = dict(self._others.items() & inodes.items()) if self._host.live else {}
        for name in sorted(inodes.keys() - others):
            vendor_id = _hex(bus, f"{name}/vendor", 4)
            if vendor_id is not None and vendor_id not in self._vendor_ids:
                others[name] = inodes[name]
                continue
            entry = bus.at(name)
            address, class_code = PciAddress.parse(name), _hex(entry, "class", 6)
            if address is None or vendor_id is None or class_code is None:
                unreadable.append(name)
            else:
                functions.append(_read_function(entry, address, vendor_id, class_code))
        self._others = others
        return PciBus(tuple(sorted(functions, key=lambda function: function.address)), tuple(unreadable))


def _read_function(entry: HostRoot, address: PciAddress, vendor_id: str, class_code: str) -> PciFunction:
    numa_node = entry.integer("numa_node")
    driver_link = entry.stat("driver", follow=False)
    override = entry.text("driver_override")
    return PciFunction(
        address=address,
        path=entry.path,
        vendor_id=vendor_id,
        device_id=_hex(entry, "device", 4),
        class_code=class_code,
        numa_node=numa_node if numa_node is not None and numa_node >= 0 else None,
        modalias=entry.text("modalias"),
        driver=entry.link_name("driver"),
        driver_module=entry.link_name("driver/module"),
        driver_override=override if override and override != "(null)" else None,
        binding=driver_link.st_ino if driver_link else None,
        physical_function=PciAddress.parse(entry.link_name("physfn") or ""),
        total_vfs=entry.integer("sriov_totalvfs"),
        active_vfs=entry.integer("sriov_numvfs"),
    )


def _hex(entry: HostRoot, name: str, digits: int) -> str | None:
    value = entry.integer(name, 16)
    return f"{value:0{digits}x}" if value is not None and 0 <= value < 16**digits else None
