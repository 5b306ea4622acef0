"""Resolves flags, environment variables, the configuration file and the defaults into `Settings`."""

from __future__ import annotations

import atexit
import logging
import os
import re
import shutil
import socket
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from agent.allocation.hami import limiter_files
from agent.configuration.by_node import ByNode
from agent.configuration.groups import read_groups
from agent.configuration.ownership import in_effect
from agent.configuration.plugin_configs import read_plugin_configs
from agent.configuration.rdma_pools import read_shared_config
from agent.configuration.schema import DEFAULT_USAGE_DIR, Config, MonitorsConfig, check_against_profiles
from agent.configuration.snapshot_paths import without_host_paths
from agent.configuration.text import ConfigText, kept_copy, read_at_start, read_text
from agent.fleet.keys import NAME_PATTERN
from agent.persistence.memory import Memory, NodeChoice
from agent.snapshot.context import CONFIG, TOPOLOGY
from probes.document import Document, DocumentError
from probes.nccl_topology import StatedPlace, read_topology_file
from probes.observer import Observer
from probes.pci import PciAddress
from probes.profile import Module, Profile
from probes.root import HostRoot
from probes.runtime import kubelet_root
from probes.vendors.profiles import Note, load_catalog, profile_files

log = logging.getLogger(__name__)

DEFAULT_CONFIG = Path("/etc/accelnode/config.yaml")
DEFAULT_STATE_DIR = Path("/var/lib/accelnode")
DEFAULT_RUN_DIR = Path("/run/accelnode")
DEFAULT_LISTEN = "127.0.0.1:9412"
_HOST_VENDORS_DIR = "/etc/accelnode/vendors.d"
_CDI_DIR = "/var/run/cdi"
_KUBELET_DIR = "/var/lib/kubelet"
_POD_NAMESPACE = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"


class SettingsError(Exception):
    """Bad usage. The message is shown to the user as it is."""


class KubeletPaths(Struct, frozen=True):
    # The device-plugin directory does not follow the kubelet's --root-dir; the others do.
    device_plugins: Path
    root: Path
    root_given: bool = True  # False: the default, which the running kubelet's --root-dir overrules

    def following(self, host: HostRoot) -> KubeletPaths:
        """These paths with the running kubelet's --root-dir, unless one was given. Reads the process list."""
        return (
            self if self.root_given else replace(self, root=host.locate(kubelet_root(host) or _KUBELET_DIR))
        )


class ClusterAccess(Struct, frozen=True):
    node_name: str
    kubeconfig: Path | None  # None: the pod's service account
    namespace: str | None = None  # of the agent's pod


class Settings(Struct, frozen=True):
    host: HostRoot
    config: Config
    profiles: tuple[Profile, ...]
    profile_files: tuple[Path, ...]  # the user's own profiles
    topology_file: Path | None
    stated_places: Mapping[PciAddress, StatedPlace]
    # None: use a temporary directory. The defaults apply only to root on a live host.
    state_dir: Path | None
    run_dir: Path | None
    listen: tuple[str, int]
    kubelet: KubeletPaths | None
    cluster: ClusterAccess | None
    node_name: str
    usage_dir: Path | None  # None: no PodUsageMonitor is served
    cdi_dir: Path | None  # None: no spec is written
    log_format: str
    log_level: str
    config_path: Path | None = None  # None: there is no file to reread, as with a snapshot's stored one
    config_optional: bool = False
    config_text: ConfigText = ConfigText()
    config_kept: bool = False  # the file is empty, and the text is the last good one that an agent kept
    borrowed_config: bool = False  # the host is a snapshot, and the file was not written for it
    dropped_paths: tuple[str, ...] = ()  # the path keys of a borrowed file that are ignored
    config_copy: Path | None = None  # where to keep the last good text; None: nowhere
    by_node: ByNode | None = None  # None: no setting depends on the Node's labels
    choice: NodeChoice = NodeChoice()  # what the Node's labels chose; `config` reflects it
    options: Mapping[str, str | None] = {}  # what flags and variables gave, for a command that we start
    vendor_notes: tuple[Note, ...] = ()
    contested: tuple[tuple[str, str], ...] = ()  # vendors whose profiles match the same cards

    @property
    def config_files(self) -> list[Path]:
        groups, named = (self.by_node.groups, self.by_node.plugin_configs) if self.by_node else ((), {})
        shared = (each.rdma.shared_config for each in (self.config, *(group.config for group in groups)))
        more = [each.directory / name for each in named.values() for name in ("", *each.files)]
        return [self.config_path, *map(Path, filter(None, shared)), *more] if self.config_path else []

    @property
    def as_written(self) -> Settings:
        """These settings with the base configuration, ignoring what the Node's labels chose."""
        return replace(self, config=self.by_node.base, choice=NodeChoice()) if self.by_node else self

    def following(self, choice: NodeChoice) -> Settings:
        return replace(self, config=self.by_node.config_for(choice), choice=choice) if self.by_node else self

    def lacks_node(self, memory: Memory) -> bool:
        """Whether there is a Node that has never been read, so that its labels may yet change the policy."""
        return self.cluster is not None and (memory.node_labels is None or not self.choice.known)

    @property
    def host_cdi_dir(self) -> str | None:
        """`cdi_dir` as a path on the host, which is how the container runtime sees it."""
        return self.host.path_on_host(self.cdi_dir) if self.cdi_dir else None

    def reread(self) -> Settings:
        """These settings with the file read again. Values from options are kept. Raises DocumentError."""
        if self.config_path is None:
            return self
        text, document = read_text(self.config_path, optional=self.config_optional)
        config, dropped = document.decode(Config), self.dropped_paths
        if self.borrowed_config:
            config, dropped = without_host_paths(config, self.config_path)
        config, by_node = _with_groups(config, self.profiles, document)
        fresh = replace(self, config=config, by_node=by_node, choice=NodeChoice())
        return replace(fresh, config_text=text, config_kept=False, dropped_paths=dropped)

    def observer(self, *, hurried: bool = False) -> Observer:
        elsewhere = self.cdi_dir and self.cdi_dir != self.host.locate(_CDI_DIR)
        cdi = [HostRoot.open("/").at(str(self.cdi_dir))] if elsewhere else []
        allocation, profiles = self.config.allocation, in_effect(self.config, self.profiles, self.contested)
        return Observer(
            self.host,
            [_with_ipoib(each) if self.config.rdma.ipoib else each for each in profiles],
            self.config.vendors,
            cdi,
            hurried=hurried,
            look_for=limiter_files(allocation.hami.directory) if allocation.mode == "hami" else (),
            rdma_names=self.config.rdma.device_names,
        )


def _with_ipoib(profile: Profile) -> Profile:
    modules = (*profile.driver.modules, *[Module(names=("ib_ipoib",))] * profile.provides_rdma)
    return replace(profile, driver=replace(profile.driver, modules=modules))


def _with_groups(
    given: Config, profiles: Sequence[Profile], document: Document
) -> tuple[Config, ByNode | None]:
    base = _complete(given, profiles, document)
    groups = read_groups(document, given, profiles, _complete)
    named = read_plugin_configs(base)
    has_layouts = any(vendor.mig_layouts.enabled for vendor in base.vendors.values())
    return base, ByNode(base, groups, named) if groups or named or has_layouts else None


def _complete(config: Config, profiles: Sequence[Profile], document: Document) -> Config:
    if config.rdma.shared_config:
        pools = (*config.rdma.pools, *read_shared_config(Path(config.rdma.shared_config)))
        config = replace(config, rdma=replace(config.rdma, pools=pools))
    # Elsewhere a key without a value counts as left out, but a vendor's name alone is meant to opt in.
    named = (each.name for each in profiles if each.opt_in and document.has_read(f"vendors.{each.name}"))
    config = replace(config, vendors=config.vendors | {name: config.vendor(name) for name in named})
    check_against_profiles(config, profiles, document)
    return config


def resolve(options: Mapping[str, str | None]) -> Settings:
    """`options` holds what flags and variables gave, under the names of `Config`'s fields."""
    config_path = Path(options.get("config") or DEFAULT_CONFIG)
    text, document = read_at_start(config_path, optional=not options.get("config"))
    # The copy cannot be in the stateDir that the file sets: an emptied file no longer names it.
    copy = kept_copy(Path(options.get("state_dir") or DEFAULT_STATE_DIR).absolute(), config_path)
    if text.data or not os.path.isfile(copy):
        return _resolve(options, config_path, copy, text, document)
    if not os.access(copy, os.R_OK):
        log.warning("%s is empty, and only root can read %s: going by the defaults", config_path, copy)
        return _resolve(options, config_path, copy, text, document)
    try:
        settings = _resolve(options, config_path, copy, *read_text(copy))
    except DocumentError as error:
        raise DocumentError(
            f"{config_path} is empty, and its last good text in {copy} cannot be used: {error}. "
            f"Correct that, restore {config_path}, or write {{}} to it for the defaults."
        ) from None
    return replace(settings, config_kept=settings.config_path is not None)


def _resolve(
    options: Mapping[str, str | None], config_path: Path, copy: Path, text: ConfigText, document: Document
) -> Settings:
    optional = not options.get("config")
    config = Config() if document.empty else document.decode(Config)

    def option(name: str) -> str | None:
        value: str | None = options.get(name) or getattr(config, name)
        return value

    def path(name: str) -> Path | None:
        return Path(value).absolute() if (value := option(name)) else None

    host = _open_host(option("host_root") or "/")
    named = config.host_root and os.path.realpath(config.host_root)
    borrowed = not host.live and named != os.path.realpath(option("host_root") or "/")
    config, dropped = without_host_paths(config, config_path) if borrowed else (config, ())
    if stored := optional and _stored(host, CONFIG):
        text, document = read_text(stored)
        config = replace(document.decode(Config).deciding(config), node_groups=())
    topology_file = path("topology_file") or _stored(host, TOPOLOGY)
    files = _profile_files(host, path("vendors_dir"), config_path)
    catalog = load_catalog(files)
    config, by_node = _with_groups(config, catalog.profiles, document)
    owns_host = host.live and os.geteuid() == 0
    node_name = option("node_name") or socket.gethostname().lower()
    return Settings(
        host=host,
        config=config,
        profiles=catalog.profiles,
        vendor_notes=catalog.notes,
        contested=catalog.contested,
        profile_files=tuple(files),
        topology_file=topology_file,
        stated_places=read_topology_file(topology_file) if topology_file else {},
        state_dir=path("state_dir") or (DEFAULT_STATE_DIR if owns_host else None),
        run_dir=path("run_dir") or (DEFAULT_RUN_DIR if owns_host else None),
        listen=_parse_listen(option("listen") or DEFAULT_LISTEN),
        kubelet=_kubelet_paths(host, path("device_plugin_dir"), path("kubelet_dir")),
        cluster=_cluster_access(host, path("kubeconfig"), node_name),
        node_name=node_name,
        usage_dir=_usage_dir(host, config.monitors),
        cdi_dir=path("cdi_dir") or (host.locate(_CDI_DIR) if owns_host else None),
        log_format=option("log_format") or "plain",
        log_level=option("log_level") or "info",
        config_path=None if stored else config_path,
        config_optional=optional,
        config_text=text,
        borrowed_config=borrowed,
        dropped_paths=dropped,
        by_node=by_node,
        options=options,
        config_copy=copy if not stored and (options.get("state_dir") or owns_host) else None,
    )


def _open_host(name: str) -> HostRoot:
    if os.path.isfile(name):
        from agent.snapshot.archive import unpack

        scratch = tempfile.mkdtemp(prefix="accelnode-snapshot-")
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        return HostRoot.open(unpack(Path(name), Path(scratch)))
    if not os.path.isdir(name):
        raise SettingsError(f"--host-root: {name} is neither a directory nor an archive")
    return HostRoot.open(name)


def _stored(host: HostRoot, name: str) -> Path | None:
    """The path of a settings file that was saved in a snapshot. None on a live host, or if there is none."""
    return host.locate(name) if not host.live and host.exists(name) else None


def _profile_files(host: HostRoot, given: Path | None, config_path: Path) -> list[Path]:
    if given and not given.is_dir():
        raise SettingsError(f"--vendors-dir: {given} is not a directory")
    own = given or config_path.absolute().with_name("vendors.d")
    files = [*profile_files(host, _HOST_VENDORS_DIR), *profile_files(HostRoot.open("/"), str(own))]
    return list(dict.fromkeys(files))


def _parse_listen(text: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?a)(?:\[([0-9a-fA-F:.]+)\]|([-\w.]*)):([0-9]{1,5})", text)
    if not found or int(found[3]) > 65535:
        raise SettingsError(f"--listen: {text!r} is not HOST:PORT, such as {DEFAULT_LISTEN} or [::1]:9412")
    return found[1] or found[2], int(found[3])


def _kubelet_paths(host: HostRoot, device_plugins: Path | None, root: Path | None) -> KubeletPaths | None:
    if host.live:
        device_plugins = device_plugins or host.locate(f"{_KUBELET_DIR}/device-plugins")
        return KubeletPaths(device_plugins, root or host.locate(_KUBELET_DIR), root_given=root is not None)
    # A snapshot's cards must never reach this machine's kubelet by default.
    if device_plugins:
        return KubeletPaths(device_plugins, root or device_plugins.parent)
    return KubeletPaths(root / "device-plugins", root) if root else None


def _usage_dir(host: HostRoot, monitors: MonitorsConfig) -> Path | None:
    if not monitors.enabled:
        return None
    if host.live:
        return host.locate(monitors.directory)
    return None if monitors.directory == DEFAULT_USAGE_DIR else Path(monitors.directory)


def _cluster_access(host: HostRoot, kubeconfig: Path | None, name: str) -> ClusterAccess | None:
    in_pod = host.live and "KUBERNETES_SERVICE_HOST" in os.environ
    if not kubeconfig and not in_pod:
        return None
    if not re.fullmatch(NAME_PATTERN, name):
        raise SettingsError(f"--node-name: {name!r} is not a Node's name (lower case, digits, '-' and '.')")
    return ClusterAccess(name, kubeconfig, HostRoot.open("/").text(_POD_NAMESPACE) if in_pod else None)
