"""The configuration file. docs/configuration.md is its reference."""

import re
from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from agent.allocation import hami
from agent.configuration.expect import CheckConfig, Expect, check_expected_vendors
from agent.configuration.layouts import LayoutsConfig
from agent.configuration.ownership import Claim, claims
from agent.configuration.rdma_pools import RdmaConfig
from probes.devices import SiteFacts
from probes.document import Deferred, Document, Section, shaped, shortened, suggest
from probes.fault_rules import FaultCode, FaultSeverity
from probes.globs import matches
from probes.profile import LabelFamily, Profile, Replicas
from probes.shapes import LABEL_NAME, HostPath, LabelKey, ModuleName, ResourceName, VendorName
from probes.vendors import files_named
from probes.vendors.clashes import is_left_out

DEFAULT_USAGE_DIR = "/var/log/accelnode"

FamilyMode = Literal["auto", "on", "off"]
LogFormat = Literal["plain", "json"]
LogLevel = Literal["debug", "info", "warning", "error"]

ParameterName = Annotated[str, shaped(r"(?a)\w[-\w]*", "a module parameter's name")]
ParameterValue = Annotated[str, shaped(r"(?a)[-\w.,:;=/+@]+", "a parameter's value (no spaces or quotes)")]
Seconds = Annotated[float, Meta(ge=0, le=86_400)]
Scaling = Annotated[float, Meta(ge=0.01, le=100)]
Namespace = Annotated[str, shaped(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", "a namespace's name")]
LabelSelector = Annotated[str, shaped(r"(?a)[-\w./=!,() ]{0,1024}", "a label selector, such as app=train")]
RuntimeName = Literal["containerd", "crio", "docker"]
ConditionType = Annotated[
    str, shaped(r"(?a)(?:[-a-z0-9.]{1,200}/)?[A-Za-z][-\w.]{0,62}", "a condition's type, such as GpuFault")
]
GroupName = Annotated[str, shaped(f"(?a){LABEL_NAME}", "a name that a label can hold, such as pool-a")]
Argument = Annotated[str, shaped(r"[^\0\n]{0,4096}", "one line of at most 4,096 characters")]

_KUBERNETES_CONDITIONS = ("memorypressure", "diskpressure", "pidpressure", "networkunavailable")


class PluginConfigs(Section, frozen=True):
    directory: str = ""  # required, but not by the chart's schema: the chart fills it in
    default: str | None = None
    fallback_strategies: tuple[Literal["named", "single", "empty"], ...] = ("named", "single")


class VendorConfig(SiteFacts, frozen=True, kw_only=True):
    peermem: bool = True
    device_plugin: bool = True
    take_over: bool = False
    resource_name: ResourceName | None = None
    replicas: Replicas | None = None
    replica_policy: Literal["spread", "pack"] = "spread"
    rename_shared: bool = False
    one_per_container: bool = False
    resource_by_model: dict[str, ResourceName] = {}
    mig_strategy: Literal["none", "single", "mixed"] = "none"
    module_parameters: dict[ModuleName, dict[ParameterName, ParameterValue]] = {}
    replicas_by_resource: dict[str, Replicas] = {}
    plugin_configs: PluginConfigs | None = None
    install_command: tuple[Argument, ...] = ()
    partition_strategy: Literal["single", "mixed"] = "single"
    mig_layouts: LayoutsConfig = LayoutsConfig()

    def __post_init__(self) -> None:
        if self.install_command and not re.fullmatch(r"(?a)[\w/][-\w./+@]*", self.install_command[0]):
            raise ValueError(
                f"installCommand: {shortened(self.install_command[0])!r} is no program's name. No shell "
                "runs, so give a list, such as [apt-get, install, --yes, PACKAGE]"
            )

    def replicas_of(self, resource: str, default: int) -> int:
        """The count of the first glob in `replicasByResource` that matches."""
        counts = (count for glob, count in self.replicas_by_resource.items() if matches(resource, [glob]))
        return next(counts, default)


class ModulesConfig(Section, frozen=True):
    timeout_seconds: Annotated[float, Meta(ge=1, le=3600)] = 120.0
    settle_seconds: Seconds = 5.0


class HamiConfig(Section, frozen=True):
    split: Replicas = 10
    encoding: Literal["json", "comma"] = "json"  # HAMi 2.8 switched from comma to json
    init_container_slots: bool = True  # from HAMi 2.9
    memory_scaling: Scaling = 1.0
    core_scaling: Scaling = 1.0
    directory: HostPath = "/usr/local/vgpu"


class AllocationConfig(Section, frozen=True):
    mode: Literal["device-plugin", "hami", "dra", "off"] = "device-plugin"
    delivery: Literal["auto", "cdi", "mounts", "runtime"] = "auto"
    take_over_after_seconds: Seconds = 600.0
    hami: HamiConfig = HamiConfig()


class ToolkitConfig(Section, frozen=True):
    enabled: bool = False
    runtime: RuntimeName | None = None  # None: whichever runtime answers on its socket
    config_file: HostPath | None = None
    socket: HostPath | None = None
    add_runtime: VendorName | None = None
    set_as_default: bool = False


class ReloadOptions(Section, frozen=True, kw_only=True):
    evict: bool = True
    drain: bool = False
    force: bool = False
    pod_selector: LabelSelector = ""
    timeout_seconds: Annotated[float, Meta(ge=1, le=604_800)] = 600.0
    delete_empty_dir_data: bool = False
    install: bool = True  # where the vendor has an `installCommand`


class MaintenanceConfig(ReloadOptions, frozen=True, kw_only=True):
    vendor_labels: bool = True
    remote_reloads: bool = True
    max_parallel: Annotated[int, Meta(ge=1, le=1000)] = 1
    lease_namespace: Namespace = "accelnode"
    lease_seconds: Annotated[int, Meta(ge=3, le=3600)] = 300
    install_timeout_seconds: Annotated[int, Meta(ge=1, le=86_400)] = 1800


class LabelsConfig(Section, frozen=True):
    grace_seconds: Seconds = 60.0
    families: dict[LabelFamily, FamilyMode] = {}
    feature_file: str | None = None
    wait_for_peermem: bool = False


class ClusterConfig(Section, frozen=True):
    startup_taint: LabelKey | None = None
    fault_condition: ConditionType = "AcceleratorFault"

    def __post_init__(self) -> None:
        name = self.fault_condition
        if name.lower().endswith("ready"):
            raise ValueError(
                f"faultCondition: {name!r} ends in Ready, so node repairers would take its False, "
                "which means no fault, for the bad value"
            )
        if name.lower() in _KUBERNETES_CONDITIONS:
            raise ValueError(f"faultCondition: {name!r} is a condition of Kubernetes itself")


class MetricsConfig(Section, frozen=True):
    enabled: bool = True
    interval_seconds: Annotated[float, Meta(ge=0.1, le=3600)] = 15.0
    timeout_seconds: Annotated[float, Meta(ge=0.1, le=3600)] = 30.0
    counters: str | None = None
    vendor_names: bool = False


class HealthConfig(Section, frozen=True):
    severities: dict[FaultCode, FaultSeverity] = {}
    observe_only: bool = False
    quiet_seconds: Seconds = 300.0


class MonitorsConfig(Section, frozen=True):
    enabled: bool = True
    directory: HostPath = DEFAULT_USAGE_DIR
    file_mebibytes: Annotated[float, Meta(ge=0.001, le=10_000)] = 10.0
    namespace_quota_mebibytes: Annotated[float, Meta(ge=1, le=1_000_000)] = 256.0
    total_quota_mebibytes: Annotated[float, Meta(ge=1, le=1_000_000)] = 2048.0
    min_free_percent: Annotated[float, Meta(ge=0, le=100)] = 16.0  # the kubelet starts to evict at 15


class SlurmConfig(Section, frozen=True):
    drain_on: Literal["failed", "degraded"] = "failed"
    scontrol: HostPath | None = None


class NodeGroup(Section, frozen=True):
    """A group as written. groups.py decodes `selector` and `config` once the base is known."""

    name: GroupName
    selector: Deferred
    config: Deferred | None = None


class Config(Section, frozen=True):
    # Command-line options, which a flag or a variable overrides.
    host_root: str | None = None
    state_dir: str | None = None
    run_dir: str | None = None
    vendors_dir: str | None = None
    node_name: str | None = None
    kubeconfig: str | None = None
    listen: str | None = None
    kubelet_dir: str | None = None
    device_plugin_dir: str | None = None
    cdi_dir: str | None = None
    topology_file: str | None = None
    log_format: LogFormat | None = None
    log_level: LogLevel | None = None

    vendors: dict[VendorName, VendorConfig] = {}
    modules: ModulesConfig = ModulesConfig()
    allocation: AllocationConfig = AllocationConfig()
    rdma: RdmaConfig = RdmaConfig()
    container_toolkit: ToolkitConfig = ToolkitConfig()
    maintenance: MaintenanceConfig = MaintenanceConfig()
    labels: LabelsConfig = LabelsConfig()
    cluster: ClusterConfig = ClusterConfig()
    metrics: MetricsConfig = MetricsConfig()
    health: HealthConfig = HealthConfig()
    monitors: MonitorsConfig = MonitorsConfig()
    node_groups: tuple[NodeGroup, ...] = ()
    expect: Expect = Expect()
    check: CheckConfig = CheckConfig()
    slurm: SlurmConfig = SlurmConfig()

    def deciding(self, base: "Config") -> "Config":
        """`base`, with this configuration's settings that affect reports. No path to write to is copied."""
        labels = replace(self.labels, feature_file=base.labels.feature_file)
        return replace(
            base,
            vendors=self.vendors,
            modules=self.modules,
            allocation=self.allocation,
            rdma=replace(self.rdma, shared_config=None),
            labels=labels,
            health=self.health,
            expect=self.expect,
            check=replace(self.check, automatic=False),
        )

    def vendor(self, name: str) -> VendorConfig:
        return self.vendors.get(name, VendorConfig())

    def resource_name(self, profile: Profile) -> str | None:
        return self.vendor(profile.name).resource_name or (
            profile.resource.name if profile.resource else None
        )

    def replicas(self, profile: Profile) -> int:
        return self.vendor(profile.name).replicas or (profile.resource.replicas if profile.resource else 1)


_KEYS = dict(zip(Config.__struct_fields__, Config.__struct_encode_fields__, strict=True))
_OPTIONS = Config.__struct_fields__[: Config.__struct_fields__.index("vendors")]
# By field name, the keys read only at start: sockets, directories and log handlers are set up once.
READ_AT_START = {name: _KEYS[name] for name in (*_OPTIONS, "monitors")}


def check_against_profiles(config: Config, profiles: Sequence[Profile], document: Document) -> None:
    check_expected_vendors(config.expect, profiles, document)
    names = [profile.name for profile in profiles]
    for name in config.vendors:
        if name not in names and not is_left_out(name, profiles):
            raise document.error(f"vendors.{name}", f"unknown vendor; {suggest(name, names)}")
        named, place = config.vendors[name].plugin_configs, f"vendors.{name}.pluginConfigs"
        if named and name not in files_named("plugin_config.py"):
            raise document.error(place, f"{name}'s plugin has no such files")
        if named and not named.directory:
            raise document.error(place, "the key 'directory' is required, outside nodeGroups")
    first: dict[str, Claim] = {}
    for claim in (each for each in claims(config, profiles) if not each.yields):
        if (other := first.setdefault(claim.resource, claim)).group != claim.group:
            raise document.error(claim.key, f"{claim.resource} is already the resource of {other.owner}")
    for name, vendor in config.vendors.items():
        shared = (vendor.replicas or 1) > 1 or vendor.replicas_by_resource
        divided = shared or vendor.resource_by_model or vendor.mig_strategy != "none"
        if divided and config.allocation.mode == "hami" and hami.divides(name):
            cause = "HAMi divides these cards, so leave out replicas, resourceByModel and migStrategy"
            raise document.error(f"vendors.{name}", cause)
