"""The kernel modules that a vendor's cards need, and whether each is installed and loaded."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping

from probes.facts import Device, ModuleFacts, ModuleFile
from probes.globs import matches
from probes.install_rules import name_of_file
from probes.kernel import Kernel, module_name
from probes.modprobe_config import ModprobeConfig, read_modprobe_config
from probes.module_lookup import Lookup, drivers_for, look_up
from probes.module_tree import ModuleTree
from probes.pci import PciFunction
from probes.profile import Profile
from probes.root import HostRoot

Configs = Mapping[str, ModprobeConfig]  # by driver root: each has a modprobe.d of its own
NO_RULES = ModprobeConfig({}, {}, frozenset())
_VERSIONS = ("version", "srcversion")


def chain_of(
    profile: Profile, devices: tuple[Device, ...], trees: list[ModuleTree], configs: Configs | None = None
) -> Iterator[tuple[str, ...]]:
    managed = [device for device in devices if device.managed]
    for link in profile.driver.modules:
        functions = [d.function for d in managed or devices if link.covers(d.function.device_id)]
        if not link.modalias:
            # With `allByModalias`, module names change between releases, so accept the bound module too.
            renamed = (f.driver_module for f in functions if f.driver_module and _is_renamed(profile, f))
            yield from [tuple(dict.fromkeys((*link.names, *renamed)))] if functions else []
            continue
        choices = set()
        for function in functions:
            bound = managed and function.driver_module
            names = [bound] if bound else _by_modalias(function, trees, configs)
            choices.add(tuple(name for name in names if not matches(name, profile.driver.conflicts)))
        # One card without a driver must not keep the driver of the others from loading.
        yield from sorted(choices - {()} or choices)


def _is_renamed(profile: Profile, function: PciFunction) -> bool:
    driver = profile.driver
    return (
        driver.all_by_modalias and len(driver.modules) == 1 and matches(function.driver or "", driver.binds)
    )


def optional_names(
    profile: Profile,
    devices: tuple[Device, ...],
    trees: list[ModuleTree],
    configs: Configs,
    chain: Container[str],
) -> list[str]:
    driver = profile.driver
    cards = {d.function.modalias: d.function for d in devices if d.managed and driver.all_by_modalias}
    resolved = (name for function in cards.values() for name in _by_modalias(function, trees, configs))
    more = (name for name in resolved if name not in chain and not matches(name, driver.conflicts))
    return list(dict.fromkeys(map(module_name, (*driver.optional_modules, *more))))


def _by_modalias(function: PciFunction, trees: list[ModuleTree], configs: Configs | None) -> list[str]:
    rules = ((tree, configs[tree.root] if configs else NO_RULES) for tree in trees)
    return [name for tree, config in rules for name in drivers_for(function.modalias or "", tree, config)]


def read_module(
    host: HostRoot,
    kernel: Kernel,
    trees: list[ModuleTree],
    name: str,
    configs: Configs | None = None,
    *,
    needed: bool = False,
) -> ModuleFacts:
    """The module's loaded and installed state. Only a `needed` module is also sought in modules.alias."""
    name, present = module_name(name), kernel.modules or {}
    file, found = None, Lookup()
    for tree in trees:
        inside = host.nested(tree.root)
        config = configs[tree.root] if configs else read_modprobe_config(inside)
        found = look_up(name, tree, config, declared=needed and name not in present)
        if found.files:
            needs = tuple(filter(None, map(name_of_file, found.files[1:])))
            stamp = " ".join(str(inside.stamp(path)) for path in found.files)
            file = ModuleFile(tree.root, found.files[0], needs, stamp)
        if found.files or found.unclear:
            break
    # Debian's nvidia-current.ko calls itself nvidia once it is loaded. Most modules keep their file's name.
    loaded_as = next((each for each in (name, *found.names) if each in present), name)
    entry = present.get(loaded_as)
    loaded: bool | None = bool(entry and entry.live) or any(name in tree.builtin for tree in trees)
    if kernel.modules is None and not loaded:
        loaded = host.text(f"/sys/module/{name}/initstate") == "live" or None
    knowable = any(tree.dependencies is not None for tree in trees) and not found.unclear
    version, source_version = host.at(f"/sys/module/{loaded_as}").texts(_VERSIONS, needed=_VERSIONS)
    return ModuleFacts(
        name=name,
        loaded=loaded,
        changing=entry is not None and not entry.live,
        installed=file is not None if file or knowable else None,
        file=file,
        version=version,
        source_version=source_version,
        other_names=found.names,
        unclear_rule=found.unclear,
    )
