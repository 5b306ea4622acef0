"""Everything that one scan of the host found."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property, lru_cache

from msgspec import Struct

from probes.cdi import PinnedMajor
from probes.cdi_hooks import HookProgram
from probes.driver_files import DriverFile
from probes.file_search import Unusable
from probes.globs import matches
from probes.installers import FoundRoot
from probes.kernel import RDMA_MODULES, Kernel
from probes.modprobe_config import ModprobeConfig
from probes.module_lookup import UnclearRule
from probes.named_rdma import NamedRdmaDevice
from probes.nodes import DeviceNode
from probes.other_nics import OtherNic
from probes.pci import PciAddress, PciFunction
from probes.pcie import Route
from probes.platform import Platform
from probes.profile import CardFilter, Profile, Role
from probes.rdma import RdmaPort
from probes.slow_reads import Silence
from probes.unknown import NotRead, Unknown, Unreadable, Unsupported
from probes.vendors.reader import DriverInfo, Identity
from probes.versions import Library, OnDisk

# Parts of a scan on which loading a module depends.
ESSENTIAL_PARTS = ("kernel", "PCI bus", "modprobe.d")
_ONLY_LISTED: tuple[Role, ...] = ("display", "vm-network", "data-direct")
_PASSTHROUGH_DRIVERS = ("vfio[-_]pci", "*[-_]vfio[-_]pci", "pci-stub", "pciback", "gim")


def is_reserved(function: PciFunction) -> bool:
    """Whether the function is set aside for a virtual machine, or about to be."""
    return _passes_through(function.driver or function.driver_override or "")


@lru_cache(maxsize=64)
def _passes_through(driver: str) -> bool:
    return matches(driver, _PASSTHROUGH_DRIVERS)


_covers = lru_cache(maxsize=1024)(CardFilter.covers)  # cached: each decision asks many times per card


class Unit(Struct, frozen=True):
    """One of a card's chips or partitions, which a pod gets by itself."""

    nodes: tuple[DeviceNode, ...]
    minor: int | None = None
    id: str | None = None  # if the vendor's reader names it


class Device(Struct, frozen=True, dict=True):
    function: PciFunction
    vendor: str
    role: Role
    model: str | None
    identity: Identity
    rdma_devices: tuple[str, ...]
    ports: tuple[RdmaPort, ...]
    nodes: tuple[DeviceNode, ...]
    excluded: bool
    interfaces: tuple[str, ...] = ()
    partitions: Mapping[str, tuple[DeviceNode, ...]] = {}
    vpd_digest: bytes = b""  # the same for a NIC and its Data Direct function; empty if unknown
    attributes: Mapping[str, str] = {}
    units: tuple[Unit, ...] = ()  # none for a card that is one chip, and whole. `nodes` has all of theirs.
    pending: str | None = None  # why the vendor's reader considers it not usable yet
    virtual: str | None = None  # the reader's description of the card's virtual devices, if any

    @property
    def minors(self) -> list[int]:
        every = (self.identity.minor, *(unit.minor for unit in self.units))
        return [minor for minor in dict.fromkeys(every) if minor is not None]

    def fits(self, cards: CardFilter) -> bool:
        return _covers(cards, self.function.class_code, self.function.device_id, self.model)

    @property
    def link_types(self) -> set[str]:
        """The link types of its ports, as netlink names them."""
        layers = {"Ethernet": "ether", "InfiniBand": "infiniband"}
        return {layers[port.link_layer] for port in self.ports if port.link_layer in layers}

    @property
    def address(self) -> PciAddress:
        return self.function.address

    @cached_property
    def reserved(self) -> bool:
        return is_reserved(self.function)

    @property
    def managed(self) -> bool:
        """Whether the agent loads a driver for the device and verifies it."""
        return not (
            self.reserved or self.excluded or self.function.physical_function or self.role in _ONLY_LISTED
        )


class ModuleFile(Struct, frozen=True):
    """An installed module."""

    root: str  # the driver root whose modprobe can load it
    path: str
    needs: tuple[str, ...]
    stamp: str  # changes with its file or that of a dependency


class ModuleFacts(Struct, frozen=True):
    name: str
    loaded: bool | None  # built-ins count
    changing: bool  # the kernel is loading or unloading it
    installed: bool | None
    file: ModuleFile | None
    version: str | None  # of the loaded module
    on_disk: OnDisk = OnDisk()
    source_version: str | None = None
    other_names: tuple[str, ...] = ()  # that an alias or an `install` rule leads to
    unclear_rule: UnclearRule | None = None
    file_unknown: NotRead | Unreadable | None = None  # why `on_disk` is empty

    @property
    def names(self) -> tuple[str, ...]:
        """Every name by which the kernel may know the module."""
        return self.name, *self.other_names

    def forbidden_by(self, config: ModprobeConfig) -> str | None:
        """Where modprobe's configuration forbids the module, if it does.

        Wildcards are not applied to its other names, which a rule usually loads with `modprobe -i`.
        """
        return next(
            filter(None, (config.forbids(self.name), *map(config.forbidden.get, self.other_names))), None
        )

    @property
    def needs_reload(self) -> bool | Unknown:
        """Whether the module on disk is a different build from the loaded one."""
        if self.loaded is False:
            return False
        if self.loaded is None:
            return Unreadable("/proc/modules cannot be read")
        if self.file_unknown is not None:
            return self.file_unknown
        pairs = (self.version, self.on_disk.version), (self.source_version, self.on_disk.source_version)
        differences = [ours != theirs for ours, theirs in pairs if ours and theirs]
        return any(differences) if differences else Unsupported("it has no version to compare")

    @property
    def outdated(self) -> bool:
        """Whether the module is known to need a reload."""
        return self.needs_reload is True


class VendorFacts(Struct, frozen=True, dict=True):
    profile: Profile
    devices: tuple[Device, ...]
    # The driver's chain. Each link lists its candidates; none where a modalias resolves to nothing.
    chain: tuple[tuple[ModuleFacts, ...], ...]
    aliases_known: bool  # modules.alias was read, or is not needed because every link has a candidate
    peer_modules: tuple[ModuleFacts, ...]
    driver: DriverInfo
    root: FoundRoot | None
    paused: str | None
    shared_nodes: tuple[DeviceNode, ...]
    mounts: tuple[tuple[str, str], ...]  # host path, container path
    has_firmware_tool: bool
    library_version: str | None
    library: Library | None  # for readings
    needs_fabric: bool
    fabric_runs: bool | None
    files: tuple[DriverFile, ...] = ()
    has_runtime: bool = False  # the vendor's container runtime is installed
    host_driver: bool = False  # installed on the host, so that no driver container is needed
    optional_modules: tuple[ModuleFacts, ...] = ()  # those that are installed or loaded
    unusable_files: tuple[Unusable, ...] = ()
    wants_hooks: bool = False
    hook_program: HookProgram | None = None  # looked for only if hooks are wanted
    # Set if the vendor's scan, or its read of `driver`, is stuck. All but `devices` may be stale or unread.
    silence: Silence | None = None
    # By minor, for when only the library maps minors to cards.
    numbered_nodes: Mapping[int, tuple[DeviceNode, ...]] = {}
    imex_channels: Mapping[int, DeviceNode] = {}  # those that are configured; `shared_nodes` has them too

    @property
    def name(self) -> str:
        return self.profile.name

    @property
    def loaded(self) -> bool:
        return all(any(module.loaded for module in link) for link in self.chain)

    @property
    def modules(self) -> list[ModuleFacts]:
        return [module for link in self.chain for module in link]

    @property
    def all_modules(self) -> list[ModuleFacts]:
        return [*self.modules, *self.optional_modules, *self.peer_modules]

    @property
    def nodes(self) -> list[DeviceNode]:
        partitions = (nodes for card in self.cards for nodes in card.partitions.values())
        groups = self.shared_nodes, *(card.nodes for card in self.cards), *partitions
        return list(dict.fromkeys(node for group in groups for node in group))

    @property
    def rdma_core(self) -> set[str]:
        """The modules of a NIC vendor's chain, and the parts of the RDMA stack that they need."""
        needs = (name for module in self.modules if module.file for name in module.file.needs)
        own = (name for module in self.modules for name in module.names)
        return {*own, *(name for name in needs if name.startswith(RDMA_MODULES))}

    @property
    def renamed_nodes(self) -> dict[str, str]:
        return {node.path: node.container_path for node in self.shared_nodes if node.container_path}

    @cached_property
    def cards_by_node(self) -> dict[str, list[str]]:
        """By device node, the addresses of the cards whose minor number selects it."""
        numbered = [node.path for node in self.profile.nodes.per_device if "{minor}" in node.path]
        found: dict[str, list[str]] = {}
        for card in self.cards:
            paths = {each.replace("{minor}", str(minor)) for each in numbered for minor in card.minors}
            for path in paths.intersection(node.path for node in card.nodes):
                found.setdefault(path, []).append(str(card.address))
        return found

    @cached_property
    def cards(self) -> tuple[Device, ...]:
        """The devices that pods may get."""
        return tuple(d for d in self.devices if d.managed and d.role in ("accelerator", "nic"))


class HostFacts(Struct, frozen=True):
    live: bool
    kernel: Kernel
    bus_readable: bool
    unreadable: tuple[str, ...]  # entries of the PCI bus
    vendors: tuple[VendorFacts, ...]  # those with hardware here, RDMA first
    modprobe: ModprobeConfig
    peer_api: bool | None  # the RDMA stack exports the peer-memory API; None also where nothing needs it
    pinned_majors: tuple[PinnedMajor, ...]
    peer_clients: tuple[str, ...]  # as the RDMA core shows them in sysfs, if it does
    rdma_exclusive: bool | None
    routes: Mapping[PciAddress, Route]  # of every card, and of each function that is only listed
    platform: Platform
    found_files: frozenset[str] = frozenset()  # which of the observer's `look_for` paths exist
    # Reads that missed their deadline. Their facts come from their last answer, if there was one.
    silent_cards: Mapping[str, Silence] = {}  # by address
    silent_parts: Mapping[str, Silence] = {}  # of the host as a whole, by name
    other_nics: tuple[OtherNic, ...] = ()  # looked for only beside accelerators
    named_rdma: tuple[NamedRdmaDevice, ...] = ()  # which of the observer's `rdma_names` exist
    other_functions: frozenset[str] = frozenset()  # entries of the PCI bus that no profile matches

    def vendor_of(self, device: Device) -> VendorFacts:
        return next(vendor for vendor in self.vendors if vendor.name == device.vendor)

    def profile_of(self, device: Device) -> Profile:
        return self.vendor_of(device).profile

    @property
    def is_complete(self) -> bool:
        """Whether every part has answered in this scan."""
        modules = (module for vendor in self.vendors for module in vendor.modules)
        pending = any(isinstance(module.file_unknown, NotRead) for module in modules)
        return not (pending or self.silent_cards or self.silent_parts or any(v.silence for v in self.vendors))

    @property
    def devices(self) -> list[Device]:
        return sorted((d for vendor in self.vendors for d in vendor.devices), key=lambda d: d.address)

    @property
    def rdma_vendors(self) -> list[VendorFacts]:
        return [vendor for vendor in self.vendors if any(card.role == "nic" for card in vendor.cards)]
