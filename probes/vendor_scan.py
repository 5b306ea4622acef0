"""One vendor's part of a scan: its modules, its driver and the driver's files."""

from __future__ import annotations

import re
from functools import partial

from msgspec.structs import replace

from probes import kernel_files
from probes.card_nodes import numbered_nodes
from probes.cdi_hooks import HookProgram, read_hook_program
from probes.chain import Configs, chain_of, optional_names, read_module
from probes.devices import SiteFacts
from probes.driver_files import Installed, search_driver
from probes.facts import Device, ModuleFacts, VendorFacts
from probes.imex import channel_nodes
from probes.installers import FoundRoot, find_root, paused_by_file
from probes.kernel import Kernel, module_name
from probes.libraries import loader_directories
from probes.modprobe_config import ModprobeConfig, read_modprobe_config
from probes.module_lookup import look_up
from probes.module_tree import ModuleTree, ModuleTrees
from probes.nodes import shared_nodes
from probes.profile import Node, Profile
from probes.recent import Recent
from probes.root import HostRoot
from probes.slow_reads import SlowReads
from probes.unknown import NotRead, Unknown
from probes.vendors.profiles import reader_for
from probes.vendors.reader import DriverInfo
from probes.versions import Library, OnDisk, find_library, inspect_module_file

_PROCESS_LIFETIME = 25.0
_FILES_LIFETIME = 600.0  # while the directories that they were found in stay the same
_SILENT_DRIVER = DriverInfo(node_owner=None)  # with no owner, the agent leaves the device nodes alone


class VendorScanner:
    def __init__(
        self, host: HostRoot, profile: Profile, site: SiteFacts, trees: ModuleTrees, *, hurried: bool
    ) -> None:
        self.profile = profile
        self.site = site
        self.recent = Recent()
        self._host = host
        self._trees = trees
        self._file_deadline = 0.0 if hurried and host.live else kernel_files.DEADLINE
        self._slow = SlowReads(remember=host.live)

    def not_read(self) -> VendorFacts:
        """Placeholder facts for a vendor whose first scan is stuck: nothing is known of its modules."""
        module = ModuleFacts(self.profile.name, None, False, None, None, None, file_unknown=NotRead())
        return VendorFacts(
            profile=self.profile,
            devices=(),
            chain=((module,),),
            aliases_known=False,
            peer_modules=(),
            driver=_SILENT_DRIVER,
            root=None,
            paused=None,
            shared_nodes=(),
            mounts=(),
            has_firmware_tool=False,
            library_version=None,
            library=None,
            needs_fabric=False,
            fabric_runs=None,
        )

    def scan(
        self, kernel: Kernel, modprobe: ModprobeConfig, devices: tuple[Device, ...], managed_fabric: bool
    ) -> VendorFacts:
        host, profile, site = self._host, self.profile, self.site
        own = self._trees.read(host, "/", kernel.release)
        installed = _has_own_driver(own, modprobe, profile, devices)
        root, trees = self._find_trees(kernel, own, installed=installed)
        prefix = root.root.path if root else None
        configs: Configs = {
            tree.root: modprobe if tree is own else read_modprobe_config(host.nested(tree.root))
            for tree in trees
        }
        directories = (*profile.telemetry.directories, *self._loader_directories())

        def module(name: str, *, needed: bool = False) -> ModuleFacts:
            return self._with_file(read_module(host, kernel, trees, name, configs, needed=needed))

        def library(name: str | None) -> Library | None:
            return find_library(host, prefix, name, directories) if name else None

        links = list(chain_of(profile, devices, trees, configs))
        chain = tuple(tuple(module(name, needed=True) for name in names) for names in links)
        chosen = {module_name(name) for names in links for name in names}
        optional = map(module, optional_names(profile, devices, trees, configs, chosen))
        firmware, versioned = profile.driver.firmware, library(profile.driver.library)
        switched = managed_fabric or any(device.role == "switch" and device.managed for device in devices)
        fabric = profile.driver.fabric if switched else None
        mounts = [(path, path) for path in (profile.resource.mounts if profile.resource else ())]
        if root and root.root.mount_at:
            mounts.append((root.root.path, root.root.mount_at))
        driver = self._read_driver(kernel, devices, chain[0] if chain else ())
        readable, runtime = library(profile.telemetry.library), profile.container.runtime
        search = prefix, profile.container, driver.version, versioned or readable, directories
        # Searching takes tens of milliseconds. Seeing that nothing has changed takes a few stats.
        files = self.recent.get(
            "files", (search, root), partial(search_driver, host, *search), _FILES_LIFETIME, _is_current
        )
        shared = shared_nodes(host, kernel, (*profile.nodes.shared, *map(Node, site.shared_nodes)))
        channels = channel_nodes(host, kernel, profile.name, site.imex, driver.imex_channels)
        facts = VendorFacts(
            profile=profile,
            devices=devices,
            chain=chain,
            aliases_known=all(chain) or any(tree.pci_aliases is not None for tree in trees),
            peer_modules=tuple(module(peer.name) for peer in profile.peermem.modules),
            driver=driver,
            root=root,
            paused=None,
            shared_nodes=(*shared, *channels.values()),
            mounts=tuple(mount for mount in mounts if host.exists(mount[0])),
            has_firmware_tool=firmware is not None and host.exists(firmware.program),
            library_version=versioned.version if versioned else None,
            library=readable,
            needs_fabric=fabric is not None,
            fabric_runs=self._runs(fabric.process) if fabric else None,
            files=files.files,
            has_runtime=runtime is not None and any(map(host.exists, runtime.programs)),
            host_driver=installed or bool(root and root.root.mount_at),
            optional_modules=tuple(each for each in optional if each.installed or each.loaded),
            unusable_files=files.unusable,
            wants_hooks=site.cdi_hooks,
            hook_program=self._hook_program() if site.cdi_hooks else None,
            numbered_nodes=numbered_nodes(host, kernel, profile),
            imex_channels=channels,
        )
        self._slow.forget_unasked()
        paused = paused_by_file(host, profile.driver, loaded=facts.loaded)
        return replace(facts, paused=paused, silence=self._slow.silences.get("driver"))

    def _lifetime(self, seconds: float) -> float:
        return seconds if self._host.live else 0.0

    def _loader_directories(self) -> list[str]:
        stamp, read = self._host.stamp("/etc/ld.so.conf.d"), partial(loader_directories, self._host)
        return list(self.recent.get("loader", stamp, read, self._lifetime(_FILES_LIFETIME)))

    def _runs(self, process: str) -> bool | None:
        read = partial(self._host.runs, process)
        return self.recent.get("process", process, read, self._lifetime(_PROCESS_LIFETIME))

    def _hook_program(self) -> HookProgram | None:
        host, hooks = self._host, self.profile.container.hooks
        if hooks is None or (path := next(filter(host.exists, hooks.programs), None)) is None:
            return None
        read = partial(read_hook_program, host, path, hooks)
        return self.recent.get("hooks", (path, host.stamp(path)), read, self._lifetime(_FILES_LIFETIME))

    def _with_file(self, module: ModuleFacts) -> ModuleFacts:
        if module.file is None:
            return module
        read = partial(inspect_module_file, self._host.nested(module.file.root), module.file.path)
        answers = self._slow.gather({module.file: read}, _is_known, self._file_deadline)
        found = answers.get(module.file, NotRead())
        return (
            replace(module, on_disk=found)
            if isinstance(found, OnDisk)
            else replace(module, file_unknown=found)
        )

    def _find_trees(
        self, kernel: Kernel, own: ModuleTree, *, installed: bool
    ) -> tuple[FoundRoot | None, list[ModuleTree]]:
        """The driver root, and the module trees to search, in order."""
        # With a driver image, the configured root is that container's, and unused if the host has a driver.
        configured = None if installed and self.site.driver_image else self.site.driver_root
        found = find_root(self._host, self.profile.driver, configured)
        if found is None:
            return None, [own]
        if installed and not configured:
            # The host's own driver wins, but an unfinished installer must still hold back loading.
            return found if found.unready or found.root.mount_at else None, [own]
        return found, [self._trees.read(self._host, found.root.path, kernel.release), own]

    def _read_driver(
        self, kernel: Kernel, devices: tuple[Device, ...], main: tuple[ModuleFacts, ...]
    ) -> DriverInfo:
        loaded = [module for module in main if module.loaded is not False]
        if not loaded:
            return DriverInfo()
        identities = [device.identity for device in devices]
        read = partial(reader_for(self.profile).driver, self._host, kernel, identities)
        info = self._slow.one("driver", read, _SILENT_DRIVER)
        version = loaded[0].version or info.version
        return replace(
            info, version=version if re.fullmatch(r"(?a)\w[-\w.+~]{0,62}", version or "") else None
        )


def _is_current(installed: Installed) -> bool:
    return installed.stamps.still_hold()


def _is_known(answer: OnDisk | Unknown) -> bool:
    return isinstance(answer, OnDisk)


def _has_own_driver(
    tree: ModuleTree, config: ModprobeConfig, profile: Profile, devices: tuple[Device, ...]
) -> bool:
    """Whether the host has the driver installed. An in-tree one does not count if a root `overridesHost`."""
    replaceable = any(root.overrides_host for root in profile.driver.roots)
    names = next(chain_of(profile, devices, [tree], {tree.root: config}), ())
    files = (path for name in names for path in look_up(name, tree, config).files[:1])
    return any(not (replaceable and path.startswith(f"{tree.directory}/kernel/")) for path in files)
