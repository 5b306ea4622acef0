"""One scan of the host, in parts that each have a deadline."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from probes import cdi, kernel_files
from probes.card_reads import CardReads
from probes.chain import NO_RULES
from probes.devices import SiteFacts, is_sought, read_devices
from probes.facts import Device, HostFacts, VendorFacts
from probes.kernel import Kernel, read_kernel
from probes.modprobe_config import ModprobeConfig, read_modprobe_config
from probes.module_tree import ModuleTrees
from probes.named_rdma import NamedRdmaDevice, read_named_devices
from probes.other_nics import OtherNic, read_other_nics
from probes.pci import BusScanner, PciFunction
from probes.platform import Platform, read_platform
from probes.profile import Profile
from probes.rdma import PEER_CLIENTS, namespaces_exclusive
from probes.recent import Recent
from probes.root import HostRoot
from probes.route_scan import RouteScanner
from probes.slow_reads import SlowReads
from probes.vendor_scan import VendorScanner

PEER_API_SYMBOL = "ib_register_peer_memory_client"
_PLATFORM_LIFETIME = 25.0

_NO_KERNEL = Kernel(None, None, None, {}, None, None)
_NO_PLATFORM = Platform(None, {}, False, None)


class Observer:
    """Scans the host. Keeps each part's last answer, and caches what is slow to read."""

    def __init__(
        self,
        host: HostRoot,
        profiles: Sequence[Profile],
        sites: Mapping[str, SiteFacts],
        cdi_directories: Sequence[HostRoot] = (),
        *,
        hurried: bool = False,
        look_for: Sequence[str] = (),
        rdma_names: Sequence[str] = (),
    ) -> None:
        """A `hurried` observer leaves reads that take seconds to a later scan.

        `look_for` lists host paths. Those that exist are reported in `HostFacts.found_files`.
        """
        self._host = host = replace(host, strict=True)
        self._look_for = look_for
        self._rdma_names = rdma_names
        profiles = [profile for profile in profiles if is_sought(profile, sites)]
        vendor_ids = frozenset(profile.pci.vendor for profile in profiles)
        trees = ModuleTrees(vendor_ids)
        self._vendors = [
            VendorScanner(host, each, sites.get(each.name, SiteFacts()), trees, hurried=hurried)
            for each in profiles
        ]
        self._bus = BusScanner(host, vendor_ids, self._is_matched)
        self._routes = RouteScanner(host)
        self._slow = SlowReads(remember=host.live)
        self._recent = Recent()
        self._cdi = cdi.CdiSpecs([*map(host.at, cdi.DIRECTORIES), *cdi_directories])
        self._peer_api: tuple[str, bool | None] | None = None
        self._kernel = _NO_KERNEL

    def _is_matched(self, function: PciFunction) -> bool:
        return any(each.site.role_of(each.profile, function) for each in self._vendors)

    def _left_for(self, vendor: VendorScanner, functions: tuple[PciFunction, ...]) -> tuple[PciFunction, ...]:
        """The functions that `vendor` may claim. Its `include` takes none that another profile matches."""
        if not vendor.site.include:
            return functions
        plain = SiteFacts()
        return tuple(
            function
            for function in functions
            if plain.role_of(vendor.profile, function)
            or not any(plain.role_of(other.profile, function) for other in self._vendors)
        )

    def expire(self) -> None:
        """Expires the caches, so that the next scan also reads what is otherwise read every minute or so."""
        self._routes.expire()
        for recent in (self._recent, *(vendor.recent for vendor in self._vendors)):
            recent.clear()

    def observe(self, changed: Collection[str] | None = None) -> HostFacts:
        """Scans the host. Given the sysfs paths of kernel events, rereads only the cards that they name."""
        host, slow = self._host, self._slow
        kernel_files.start(wait=True)
        # Modules before devices: a driver that is live has finished binding.
        kernel, clients = slow.one("kernel", partial(_read_kernel, host), (_NO_KERNEL, list[str]()))
        same_kernel, self._kernel = _same_modules(kernel, self._kernel), kernel
        cards = CardReads(slow, self._bus.named_by(changed) if changed is not None and same_kernel else None)
        bus = self._bus.scan(cards)
        devices = {
            each: read_devices(
                host,
                kernel,
                each.profile,
                self._left_for(each, bus.functions if bus else ()),
                each.site,
                slow,
                cards,
            )
            for each in self._vendors
        }
        devices = {scanner: found for scanner, found in devices.items() if found}
        # A card losing its driver changes nothing else, so skip the rest and tell the kubelet at once.
        skip = cards.only is not None and not any(
            each.driver and str(each.address) in cards.only for each in (bus.functions if bus else ())
        )
        modprobe = slow.one("modprobe.d", partial(read_modprobe_config, host), NO_RULES, skip=skip)
        vendors = self._scan_vendors(kernel, modprobe, devices, skip=skip)
        routes = self._routes.scan(
            cards, [each.function for v in vendors for each in v.devices if _has_path(each)]
        )
        reads: dict[str, Callable[[], Any]] = {
            "kernel symbols": partial(self._has_peer_api, kernel, vendors),
            "CDI specs": self._cdi.pinned_majors if vendors else tuple,
            "RDMA core": lambda: (host.names(PEER_CLIENTS) or (), namespaces_exclusive(host)),
            "platform": self._platform,
            "RDMA devices": partial(self._other_nics, vendors),
            "named RDMA devices": partial(self._named_rdma, kernel, vendors),
            "files": lambda: frozenset(filter(host.exists, self._look_for)),
        }
        rest = slow.gather(reads, skip=reads if skip else ())
        later_clients, rdma_exclusive = rest.get("RDMA core", ((), None))
        slow.forget_unasked()
        silent_parts = {key: each for key, each in slow.silences.items() if isinstance(key, str)}
        return HostFacts(
            live=host.live,
            kernel=kernel,
            bus_readable=bus is not None,
            unreadable=bus.unreadable if bus else (),
            vendors=tuple(vendors),
            modprobe=modprobe,
            peer_api=rest.get("kernel symbols"),
            pinned_majors=rest.get("CDI specs", ()),
            peer_clients=tuple(sorted({*clients, *later_clients})),
            rdma_exclusive=rdma_exclusive,
            routes=routes,
            platform=rest.get("platform", _NO_PLATFORM),
            found_files=rest.get("files", frozenset()),
            silent_cards=cards.silences,
            silent_parts=silent_parts,
            other_nics=rest.get("RDMA devices", ()),
            named_rdma=rest.get("named RDMA devices", ()),
            other_functions=bus.others if bus else frozenset(),
        )

    def _scan_vendors(
        self,
        kernel: Kernel,
        modprobe: ModprobeConfig,
        devices: Mapping[VendorScanner, tuple[Device, ...]],
        *,
        skip: bool,
    ) -> list[VendorFacts]:
        # Where NICs manage the switches, the switches themselves are not on the bus.
        managed_fabric = any(d.role == "fabric-management" for found in devices.values() for d in found)
        reads = {
            scanner: partial(scanner.scan, kernel, modprobe, found, managed_fabric)
            for scanner, found in devices.items()
        }
        answers, silences = self._slow.gather(reads, skip=reads if skip else ()), self._slow.silences
        vendors = []
        for scanner, found in devices.items():
            facts = answers.get(scanner) or scanner.not_read()
            vendors.append(replace(facts, devices=found, silence=silences.get(scanner, facts.silence)))
        return vendors

    def _platform(self) -> Platform:
        lifetime = _PLATFORM_LIFETIME if self._host.live else 0.0
        return self._recent.get("platform", None, partial(read_platform, self._host), lifetime)

    def _other_nics(self, vendors: list[VendorFacts]) -> tuple[OtherNic, ...]:
        devices = [device for vendor in vendors for device in vendor.devices]
        if not any(device.role == "accelerator" for device in devices):
            return ()
        names = {name for device in devices for name in device.rdma_devices}
        return read_other_nics(self._host, names, {device.address for device in devices})

    def _named_rdma(self, kernel: Kernel, vendors: list[VendorFacts]) -> tuple[NamedRdmaDevice, ...]:
        covered = {name for vendor in vendors for device in vendor.devices for name in device.rdma_devices}
        return read_named_devices(self._host, kernel, (n for n in self._rdma_names if n not in covered))

    def _has_peer_api(self, kernel: Kernel, vendors: list[VendorFacts]) -> bool | None:
        # The symbol table is megabytes that the kernel formats on each read.
        has_rdma = any(vendor.profile.provides_rdma for vendor in vendors)
        lacking = any(v.peer_modules and not any(m.loaded for m in v.peer_modules) for v in vendors)
        lacking |= any(v.profile.peermem.needs_api and v.driver.peer_client is None for v in vendors)
        if not (has_rdma and lacking):
            return None
        stamp = kernel.rdma_stack + ("" if self._host.live else str(self._host.stamp("/proc/kallsyms")))
        if self._peer_api is None or self._peer_api[0] != stamp:
            self._peer_api = stamp, self._host.search("/proc/kallsyms", PEER_API_SYMBOL.encode())
        return self._peer_api[1]


def _has_path(device: Device) -> bool:
    """Whether to read its PCIe route: for cards, devices that may yet count as cards, and Data Direct."""
    unused = device.reserved or device.excluded or device.function.physical_function
    return not unused and device.role not in ("switch", "fabric-management")


def _read_kernel(host: HostRoot) -> tuple[Kernel, list[str]]:
    """The kernel's state, and the peer-memory clients as listed before the modules were read.

    `observe` lists them again later, or a client that comes or goes meanwhile would seem unregistered.
    """
    clients = host.names(PEER_CLIENTS) or []
    return read_kernel(host), clients


def _same_modules(one: Kernel, other: Kernel) -> bool:
    """Whether modules and majors are unchanged. Ignores use counts, which change at each open of a card."""
    first, second = (
        [(name, each.live, each.address) for name, each in (kernel.modules or {}).items()]
        for kernel in (one, other)
    )
    return first == second and one.majors == other.majors
