"""PCI functions, from sysfs."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from functools import lru_cache, partial
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from probes.card_reads import CardReads
from probes.kernel_files import NoAnswerError
from probes.root import HostRoot, parse_integer
from probes.slow_reads import SlowReads
from probes.unknown import NotRead, Unreadable

DEVICES = "/sys/bus/pci/devices"

_ATTRIBUTES = ("vendor", "class", "device", "numa_node", "modalias", "sriov_totalvfs")
_ADDRESS = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{2}):([01][0-9a-f])(?:\.([0-7]))?")


class PciAddress(NamedTuple):
    domain: int
    bus: int
    device: int
    function: int

    @classmethod
    def parse(cls, text: str) -> PciAddress | None:
        """Parses any domain width (VMD 5 digits, NVML 8, lspci none), and Xid lines without a function."""
        found = _ADDRESS.fullmatch(text.strip().lower())
        return cls(*(int(part or "0", 16) for part in found.groups())) if found else None

    def __str__(self) -> str:
        return _spelt(self)

    @property
    def slot(self) -> tuple[int, int, int]:
        return self.domain, self.bus, self.device


@lru_cache(maxsize=4096)  # each decision formats addresses a thousand times
def _spelt(address: PciAddress) -> str:
    return f"{address.domain:04x}:{address.bus:02x}:{address.device:02x}.{address.function}"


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
    binding: int | None  # differs each time a driver binds, except on old kernels
    physical_function: PciAddress | None  # a guest sees none, so there a VF is an ordinary device
    total_vfs: int | None
    active_vfs: int | None
    vf_device_id: str | None = None  # of the virtual functions that it can have

    @property
    def subsystem_id(self) -> str:
        """The subsystem device id, which names the board and not the chip. Empty if unknown."""
        found = re.search(r"sd0000([0-9A-F]{4})", self.modalias or "")
        return found[1].lower() if found else ""


class PciBus(Struct, frozen=True):
    functions: tuple[PciFunction, ...]
    unreadable: tuple[str, ...]
    others: frozenset[str] = frozenset()


class BusScanner:
    """Finds the functions of some vendors. A server has hundreds of others, which are read only once."""

    def __init__(
        self,
        host: HostRoot,
        vendor_ids: Container[str],
        wanted: Callable[[PciFunction], bool] = lambda _: True,
    ) -> None:
        """`wanted` filters out the same vendors' bridges and other ordinary functions."""
        self._wanted = wanted
        self._host = host
        self._vendor_ids = vendor_ids
        # Name -> inode. In sysfs, a function that comes in the place of another has a new one.
        self._seen: dict[str, int] = {}
        self._others: set[str] = set()
        # Name -> a function that has a driver, and the stamp of its driver link when it was read.
        self._bound: dict[str, tuple[str, PciFunction]] = {}

    def named_by(self, paths: Iterable[str]) -> set[str] | None:
        """The functions that these sysfs paths are, or are below. None unless all of them are known."""
        names = {next(filter(PciAddress.parse, reversed(path.split("/"))), "") for path in paths}
        if not names <= self._seen.keys():
            return None
        for name in names:
            entry = self._host.stat(f"{DEVICES}/{name}", follow=False)
            if entry is None:
                del self._seen[name]
            elif entry.st_ino != self._seen[name]:  # another function has come in its place
                return None
        return names

    def scan(self, reads: CardReads | None = None) -> PciBus | None:
        """The vendors' functions. None if the bus itself cannot be listed."""
        reads = reads or CardReads(SlowReads(remember=False))
        names = reads.slow.one("PCI bus", self._list, None, skip=reads.only is not None)
        if names is None:
            return None
        found = reads.gather(
            "function", {name: partial(self._function, name) for name in names}, takes_lock=False
        )
        functions = _without_unlinked_vfs(
            {name: each for name, each in found.items() if isinstance(each, PciFunction)}
        )
        locked = reads.gather(
            "locked", {name: partial(_read_locked, self._host, each) for name, each in functions.items()}
        )
        whole = (replace(each, **locked.get(name, {})) for name, each in functions.items())
        return PciBus(
            tuple(sorted(whole, key=lambda function: function.address)),
            tuple(name for name in names if isinstance(found.get(name, NotRead()), (NotRead, Unreadable))),
            frozenset(self._others),
        )

    def _list(self) -> list[str] | None:
        """The bus's entries, without those known to be of no interest."""
        bus = self._host.at(DEVICES)
        inodes = bus.inodes()
        if inodes is None:
            return None
        known = dict(self._seen.items() & inodes.items()) if self._host.live else {}
        new = sorted(inodes.keys() - known)
        self._seen, self._others = known | {name: inodes[name] for name in new}, self._others & known.keys()
        self._bound = {name: self._bound[name] for name in known.keys() & self._bound.keys()}
        with suppress(NoAnswerError):  # on failure each is read separately later, which shows the stuck one
            ids = (_hex(text, 4) for text in bus.texts([f"{name}/vendor" for name in new]))
            self._others |= {name for name, each in zip(new, ids, strict=True) if self._is_other(each)}
        return sorted(self._seen.keys() - self._others)

    def _is_other(self, vendor_id: str | None) -> bool:
        return vendor_id is not None and vendor_id not in self._vendor_ids

    def _function(self, name: str) -> PciFunction | Unreadable | None:
        """A function's ids cannot change while its driver stays bound, so they are read once per bind."""
        stamp, last = self._bound.get(name, (None, None))
        entry = self._host.inside(last.path) if last else self._host.at(f"{DEVICES}/{name}")
        link = entry.stat("driver", follow=False)
        now = f"{link.st_ino}:{link.st_ctime_ns}" if link else None  # old kernels reuse the inode
        if last and stamp == now:  # the kernel adds a VF's physfn link after its driver has bound
            return replace(last, physical_function=PciAddress.parse(entry.link_name("physfn") or ""))
        self._bound.pop(name, None)
        function = self._read(name)
        if now and self._host.live and isinstance(function, PciFunction):
            self._bound[name] = now, function
        return function

    def _read(self, name: str) -> PciFunction | Unreadable | None:
        """Reads the attributes that need no device lock. None if the function is gone or not wanted."""
        entry, address = self._host.at(link := f"{DEVICES}/{name}"), PciAddress.parse(name)
        vendor, kind, device, node, modalias, total_vfs = entry.texts(_ATTRIBUTES)
        vendor_id, class_code = _hex(vendor, 4), _hex(kind, 6)
        if self._is_other(vendor_id) or (vendor is None and self._host.stat(link, follow=False) is None):
            return None
        if address is None or vendor_id is None or class_code is None:
            return Unreadable()
        driver_link = entry.stat("driver", follow=False)
        function = PciFunction(
            address=address,
            path=entry.path,
            vendor_id=vendor_id,
            device_id=_hex(device, 4),
            class_code=class_code,
            numa_node=_numa_node(node),
            modalias=modalias,
            driver=entry.link_name("driver"),
            driver_module=entry.link_name("driver/module"),
            driver_override=None,
            binding=driver_link.st_ino if driver_link else None,
            physical_function=PciAddress.parse(entry.link_name("physfn") or ""),
            total_vfs=parse_integer(total_vfs),
            active_vfs=None,
            vf_device_id=_hex(entry.text("sriov_vf_device"), 4) if total_vfs else None,
        )
        if function.device_id is None or self._wanted(function):
            return function
        self._others.add(name)
        return None


def _without_unlinked_vfs(functions: dict[str, PciFunction]) -> dict[str, PciFunction]:
    """Drops virtual functions that have no `physfn` link at the moment.

    The kernel makes that link after adding a VF, and removes it before unbinding one. In between, the VF
    would look like a card of its own, and later be reported missing.
    """

    def kind(function: PciFunction, device_id: str | None) -> tuple[str, str, str | None]:
        return function.path.rpartition("/")[0], function.vendor_id, device_id

    virtual = {kind(each, each.vf_device_id) for each in functions.values() if each.vf_device_id}
    return {
        name: each
        for name, each in functions.items()
        if each.physical_function or each.total_vfs is not None or kind(each, each.device_id) not in virtual
    }


def _read_locked(host: HostRoot, function: PciFunction) -> dict[str, object]:
    """Reads what can change without an event. The first two files need the device lock, held in a reset."""
    # With no driver bound, driver_override is the only sign that the card is meant for a VM.
    needed = () if function.driver else ["driver_override"]
    files = "driver_override", "sriov_numvfs", "numa_node", "sriov_totalvfs"
    override, active_vfs, node, total_vfs = host.inside(function.path).texts(files, needed=needed)
    return {
        "driver_override": override if override and override != "(null)" else None,
        "active_vfs": parse_integer(active_vfs),
        "numa_node": _numa_node(node),  # root may correct it
        "total_vfs": parse_integer(total_vfs),  # a driver may lower it while it probes
    }


def _numa_node(text: str | None) -> int | None:
    node = parse_integer(text)
    return node if node is not None and node >= 0 else None


def _hex(text: str | None, digits: int) -> str | None:
    value = parse_integer(text, 16)
    return f"{value:0{digits}x}" if value is not None and 0 <= value < 16**digits else None
