"""What a vendor profile can say. docs/profiles.md is the reference for those who write one."""

from typing import TYPE_CHECKING, Annotated, Literal

from msgspec import Meta

from probes.document import Section, Words, compiled, shaped
from probes.fault_rules import HealthRules
from probes.globs import matches
from probes.shapes import (
    AcsBits,
    Argument,
    AttributeName,
    ClassPrefix,
    CounterName,
    DeviceId,
    EnvName,
    EnvValue,
    FileGlob,
    HexId,
    HookArgument,
    HostPath,
    IdGlob,
    IdPattern,
    LabelKey,
    LabelValue,
    LibraryName,
    ModuleName,
    NodeGlob,
    NodePath,
    PartitionName,
    ResourceName,
    SlurmFlag,
    SysfsGlob,
    UnitName,
    VendorName,
)
from probes.shapes import is_resource_name as is_resource_name
from probes.vendors import apis, sources
from probes.vendors.families import family_choice

Role = Literal["accelerator", "nic", "switch", "fabric-management", "display", "vm-network", "data-direct"]
TrafficCounter = Literal["transmitBytes", "receiveBytes", "transmitPackets", "receivePackets"]
LimitEffect = Literal["none", "unknown", "no-dmabuf"]
if TYPE_CHECKING:
    LabelFamily = str
    SourceName = str
    ApiName = str
else:  # the choices are whatever the vendors' folders hold
    LabelFamily = family_choice()
    SourceName = Literal[tuple(sources())]
    ApiName = Literal[tuple(apis())]

Operand = Literal["all", "driver", "peermem", "container-toolkit", "device-plugin", "metrics"]

# Label variables that come from the vendor's library.
LABELLED_TRAITS = (
    "memory",
    "family",
    "computeMajor",
    "computeMinor",
    "runtimeVersion",
    "runtimeMajor",
    "runtimeMinor",
)
LABEL_VARIABLES = (
    *("count", "model", "product", "machine", "mode", "replicas", "sharing", "wait", "loaded"),
    *("migStrategy", "deviceId"),
    *("driverVersion", "driverMajor", "driverMinor", "driverRevision"),
    *LABELLED_TRAITS,
)
# Placeholders that are available in addition to a card's attributes.
ENV_VARIABLES = ("uuid", "address", "minor")
ID_VARIABLES = (*ENV_VARIABLES, "resource")

Replicas = Annotated[int, Meta(ge=1, le=1000)]


class DeviceFilter(Section, frozen=True, kw_only=True):
    devices: tuple[IdPattern, ...] = ("????",)
    except_devices: tuple[IdPattern, ...] = ()

    def covers(self, device_id: str | None) -> bool:
        if device_id is None:
            return "????" in self.devices
        return matches(device_id, self.devices) and not matches(device_id, self.except_devices)


class Match(DeviceFilter, frozen=True, kw_only=True):
    role: Role
    classes: tuple[ClassPrefix, ...]
    except_subsystems: tuple[IdPattern, ...] = ()  # subsystem device ids, which tell one board from another
    opt_in: bool = False  # only the cards that `vendors.<name>.include` lists


class Pci(Section, frozen=True):
    vendor: HexId
    match: tuple[Match, ...]
    # Text in the vital product data that marks a NIC's whole slot as fabric management.
    fabric_management_vpd: str | None = None
    virtual_functions: tuple[IdPattern, ...] = ()  # in a VM, one of these may be its own network port


class CardFilter(Section, frozen=True, kw_only=True):
    """Matches cards of one of `classes` by device id or model name. With neither given, matches all."""

    classes: tuple[ClassPrefix, ...] = ()
    devices: tuple[IdGlob, ...] = ()
    models: tuple[str, ...] = ()

    def covers(self, class_code: str, device_id: str | None, model: str | None) -> bool:
        if self.classes and not class_code.startswith(self.classes):
            return False
        named = matches(device_id or "", self.devices) or matches(model or "", self.models)
        return named or not (self.devices or self.models)


class DisplayRule(CardFilter, frozen=True, kw_only=True):
    """Cards that only drive a screen."""

    # Applies only if the host also has such a card, which this rule does not match.
    beside: CardFilter | None = None
    declined: bool = False  # applies only while the vendor's driver is not bound to the card


class Limit(CardFilter, frozen=True, kw_only=True):
    """Cards that cannot do GPUDirect RDMA, whose support is unknown, or that cannot do it by DMA-BUF."""

    effect: LimitEffect
    why: str


class DataDirect(Section, frozen=True):
    """What the maker prescribes for the switch that a `data-direct` function shares with an accelerator."""

    # The VPD field that has the same value in a Data Direct function and in its NIC.
    vpd_keyword: Annotated[str, shaped(r"[A-Z0-9]{2}", "a VPD keyword")]
    function_port: AcsBits
    accelerator_port: AcsBits
    remedy: str


class OwnRoute(Section, frozen=True):
    """A NIC's driver that calls the accelerator's by itself, and never the peer-memory API."""

    attribute: AttributeName  # the NIC's attribute that says whose memory it can reach
    accelerators: dict[HexId, Words]  # an accelerator's PCI vendor id -> globs for that attribute
    remedy: str


class GpuDirectRules(Section, frozen=True):
    limits: tuple[Limit, ...] = ()
    coherent: tuple[CardFilter, ...] = ()  # accelerators that NICs reach through a coherent link to the CPU
    data_direct: DataDirect | None = None
    own_route: OwnRoute | None = None
    own_ports: bool = False  # the accelerators have network ports of their own, and use no NIC


class Module(DeviceFilter, frozen=True, kw_only=True):
    """One link of a driver's chain: the first of `names` that is there, or what the modalias resolves to."""

    names: tuple[ModuleName, ...] = ()
    modalias: bool = False

    def __post_init__(self) -> None:
        if bool(self.names) == self.modalias:
            raise ValueError("give either 'names' or 'modalias: true'")


class DriverRoot(Section, frozen=True):
    """A directory where an installer puts the driver, instead of the host's module tree."""

    path: HostPath
    installer: str = "its installer"
    # Paths, any of which shows the root is in use; by default, any content does.
    signs: tuple[HostPath, ...] = ()
    ready_file: HostPath | None = None
    status_file: HostPath | None = None  # if it exists it must read "Ready"
    overrides_host: bool = False
    mount_at: HostPath | None = None
    lock_file: HostPath | None = None  # the root is also in use while a process has this locked


class Pause(Section, frozen=True):
    """A sign that another program is at work on the driver: a file, or a Node label's value."""

    installer: str
    file: HostPath | None = None
    label: str | None = None
    values: Words = ("*",)
    until_loaded: bool = False  # the sign stays for good, so it counts only while the driver is not loaded
    changes: Literal["driver", "partitions"] = "driver"

    @property
    def work(self) -> str:
        what = "replacing the driver" if self.changes == "driver" else "changing the cards' partitions"
        return f"{self.installer} is {what}"


class ExpectedBlacklist(Section, frozen=True):
    """A blacklist by which an installer keeps out the distribution's driver, to load its own build."""

    file: HostPath
    installer: str


class FirmwareCheck(Section, frozen=True):
    program: HostPath
    arguments: tuple[Argument, ...]
    ready: str
    service: str

    def __post_init__(self) -> None:
        compiled("ready", self.ready)


class FabricService(Section, frozen=True):
    """A daemon without which accelerators behind the vendor's switches cannot be used."""

    name: str
    process: str
    unit: str


class Driver(Section, frozen=True):
    modules: tuple[Module, ...] = (Module(modalias=True),)
    binds: Words = ("*",)
    conflicts: Words = ()
    loaded_by: str | None = None  # a service that loads the driver where the module tree lacks it
    log_tags: Words = ()
    roots: tuple[DriverRoot, ...] = ()
    pauses: tuple[Pause, ...] = ()
    firmware: FirmwareCheck | None = None
    fabric: FabricService | None = None
    services: tuple[UnitName, ...] = ()  # they keep the driver in use, so a reload stops them
    library: LibraryName | None = None  # a link to a file whose name has the driver version that it needs
    optional_modules: tuple[ModuleName, ...] = ()  # loaded after the others, where they are installed
    all_by_modalias: bool = False  # whatever else a card's modalias resolves to is an optional module
    expected_blacklists: tuple[ExpectedBlacklist, ...] = ()
    never_reload: str | None = None  # the reason, if the driver must never be reloaded


class PeerModule(Section, frozen=True):
    name: ModuleName
    below_driver: int | None = None


class PeerMemory(Section, frozen=True):
    modules: tuple[PeerModule, ...] = ()
    builtin: bool = False
    clients: Words = ()  # its names under /sys/kernel/mm/memory_peers
    needs_api: bool = False  # though built in, it works only where the RDMA stack has the peer-memory API


class Node(Section, frozen=True):
    path: NodeGlob
    required: bool = True
    sysfs: str | None = None  # a glob below the PCI function; each match gives {name}
    majors: Words = ()  # its names in /proc/devices; with them the agent may create the node
    minor: int | None = None
    container_path: NodePath | None = None  # of a shared node; it takes the place of any node of that path


class Nodes(Section, frozen=True):
    shared: tuple[Node, ...] = ()
    per_device: tuple[Node, ...] = ()  # none: take what sysfs shows below the function
    per_partition: tuple[Node, ...] = ()  # for each minor that the driver gives a partition


class Attribute(Section, frozen=True):
    """A value of each card. Without `file` or `entry`, the vendor's reader or source of readings gives it."""

    file: SysfsGlob | None = None  # the value is this file's content
    entry: SysfsGlob | None = None  # the value is this entry's name
    pattern: str | None = None  # keeps only what this finds, or its first group

    def __post_init__(self) -> None:
        if self.file and self.entry:
            raise ValueError("give either 'file' or 'entry'")
        if self.pattern is not None and compiled("pattern", self.pattern).groups > 1:
            raise ValueError("'pattern' may have one group at most")


class RdmaRules(Section, frozen=True):
    """For a vendor whose RDMA devices do not follow InfiniBand's names."""

    traffic: dict[TrafficCounter, tuple[CounterName, ...]] = {}  # the counters whose sum it is
    errors: tuple[CounterName, ...] = ()
    always_active: bool = False  # a port's state says nothing of its link
    named_only: bool = False  # its NICs join a configured pool only if that has selectors


class VendorRuntime(Section, frozen=True):
    """The vendor's own wrapper of runc."""

    name: Annotated[str, shaped(r"[a-z0-9][-a-z0-9]*", "a runtime handler's name")]
    programs: tuple[HostPath, ...]  # where it may be installed
    env: dict[EnvName, EnvValue] = {}  # variables that ask the runtime for devices
    idle_env: dict[EnvName, EnvValue] = {}  # variables that tell the runtime to add nothing


class CdiHooks(Section, frozen=True):
    """The vendor's own hooks, which run as root on the host before a container starts. Only by opt-in."""

    programs: Annotated[tuple[HostPath, ...], Meta(min_length=1)]  # where their program may be installed
    version_marker: str  # the text that precedes the version in the program's file
    oldest: str  # the oldest version with no known container escape
    commands: tuple[tuple[HookArgument, ...], ...]
    # A hook without any variable gets the container's from runc, LD_PRELOAD included.
    env: Annotated[dict[EnvName, str], Meta(min_length=1)]


class Container(Section, frozen=True):
    """The driver's files that a container needs. Globs, in which {version} is the driver's."""

    libraries: tuple[FileGlob, ...] = ()
    programs: tuple[FileGlob, ...] = ()
    firmware: tuple[FileGlob, ...] = ()  # below a firmware directory
    sockets: tuple[HostPath, ...] = ()
    runtime: VendorRuntime | None = None
    follow: tuple[FileGlob, ...] = ()  # links that may lead to libraries in another directory
    links: dict[FileGlob, LibraryName] = {}  # a name to provide -> the library's name before `.so`
    image_links: tuple[LibraryName, ...] = ()  # an image may have these as links, which a mount would follow
    required: tuple[LibraryName, ...] = ()
    library_path: tuple[HostPath, ...] = ()  # directories that the vendor's images have in LD_LIBRARY_PATH
    library_env: dict[EnvName, LibraryName] = {}  # set to the directory of that library
    uses: dict[FileGlob, str] = {}  # what does not work without a library
    data: dict[HostPath, tuple[FileGlob, ...]] = {}  # where they go -> files below /etc or a share directory
    in_place: tuple[FileGlob, ...] = ()  # below the root, and at the same path in a container
    hooks: CdiHooks | None = None
    optional_programs: tuple[FileGlob, ...] = ()  # like `programs`, but a missing one is not reported


class Resource(Section, frozen=True):
    name: ResourceName
    pooled: bool = False  # every request gets every device
    replicas: Replicas = 1
    env: dict[EnvName, EnvValue] = {}
    mounts: tuple[HostPath, ...] = ()
    aliases: Words = ()  # other resources that stand for the same cards
    rival_sockets: Words = ()  # globs for the sockets of other device plugins for the same cards
    partition_name: PartitionName | None = None  # under a `mixed` strategy, after the resource's domain
    name_by_device: dict[IdPattern, ResourceName] = {}  # overrides `name` for these device ids
    id: DeviceId | None = None  # without one, or while it cannot be filled: the UUID, or else the address
    partial_env: dict[EnvName, EnvValue] = {}  # only for a container that has some of the cards and not all

    def name_for(self, device_id: str | None) -> str | None:
        """The resource name that `name_by_device` gives the card, or None if it has the usual name."""
        return next((n for ids, n in self.name_by_device.items() if matches(device_id or "", [ids])), None)


class Telemetry(Section, frozen=True):
    source: SourceName | None = None
    library: LibraryName | None = None
    directories: tuple[HostPath, ...] = ()  # searched after the system's
    program: HostPath | None = None
    sysfs: SourceName | None = None  # a source that reads files, beside a library or a tool

    @property
    def kind(self) -> str | None:
        """How the source is read: `library`, `tool` or `sysfs`."""
        return sources()[self.source].kind if self.source else None


class CheckRules(Section, frozen=True):
    """How `accelnode check` reaches the cards."""

    api: ApiName | None = None
    libraries: tuple[LibraryName, ...] = ()  # the first that is installed
    directories: tuple[HostPath, ...] = ()  # searched after the system's
    daemons: Words = ()  # processes that keep a card open without using it
    skipped: str | None = None  # why its cards cannot be tested


class Profile(Section, frozen=True):
    name: VendorName
    pci: Pci
    models: dict[HexId, str] = {}
    driver: Driver = Driver()
    peermem: PeerMemory = PeerMemory()
    nodes: Nodes = Nodes()
    resource: Resource | None = None
    container: Container = Container()
    telemetry: Telemetry = Telemetry()
    health: HealthRules = HealthRules()
    labels: dict[LabelFamily, dict[LabelKey, LabelValue]] = {}
    opt_outs: dict[LabelKey, Operand] = {}  # the labels of the vendor's own operator
    display: tuple[DisplayRule, ...] = ()
    gpudirect: GpuDirectRules = GpuDirectRules()
    check: CheckRules = CheckRules()
    slurm_flags: tuple[SlurmFlag, ...] = ()  # gres.conf flags that make Slurm tell a job its cards
    attributes: dict[AttributeName, Attribute] = {}
    counted_labels: tuple[LabelKey, ...] = ()  # where the cards differ, each becomes <key>.<value>=<count>
    rdma: RdmaRules = RdmaRules()
    opt_in: bool = False  # only where the configuration has an entry for it under `vendors`
    # A user's profile for the same cards replaces this one, even without `replaces`.
    replaceable: bool = False
    replaces: tuple[VendorName, ...] = ()
    standalone: bool = False  # inherits nothing from a vendor folder of the same name

    @property
    def provides_rdma(self) -> bool:
        return any(match.role == "nic" for match in self.pci.match)

    def role_of(
        self, class_code: str, device_id: str | None, subsystem: str = "", *, included: bool = False
    ) -> Role | None:
        for match in self.pci.match:
            ordinary = match.opt_in or matches(subsystem, match.except_subsystems)
            if (
                class_code.startswith(match.classes)
                and match.covers(device_id)
                and (included or not ordinary)
            ):
                return match.role
        return None
