"""The modules that a vendor's cards call for, and what the host has of each."""

from __future__ import annotations

from collections.abc import Iterator

from probes.facts import Device, ModuleFacts, ModuleFile
from probes.kernel import Kernel, module_name
from probes.module_tree import ModuleTree, name_of_file
from probes.profile import Profile, matches
from probes.root import HostRoot


def chain_of(
    profile: Profile, devices: tuple[Device, ...], trees: list[ModuleTree]
) -> Iterator[tuple[str, ...]]:
    managed = [device for device in devices if device.managed]
    for link in profile.driver.modules:
        functions = [d.function for d in managed or devices if link.covers(d.function.device_id)]
        if not link.modalias:
            yield from [link.names] if functions else []
            continue
        choices = set()
        for function in functions:
            names = [name for tree in trees for name in tree.drivers_for(function.modalias or "")]
            if managed and function.driver_module:
                names = [function.driver_module]
            choices.add(tuple(name for name in names if not matches(name, profile.driver.conflicts)))
        # One card without a driver must not keep the driver of the others from loading.
        yield from sorted(choices - {()} or choices)


def read_module(host: HostRoot, kernel: Kernel, trees: list[ModuleTree], name: str) -> ModuleFacts:
    name = module_name(name)
    entry = (kernel.modules or {}).get(name)
    loaded: bool | None = bool(entry and entry.live) or any(name in tree.builtin for tree in trees)
    if kernel.modules is None and not loaded:
        loaded = host.text(f"/sys/module/{name}/initstate") == "live" or None
    file = None
    for tree in trees:
        if files := tree.files(name):
            stamps = map(host.nested(tree.root).stamp, files)
            needs = tuple(filter(None, map(name_of_file, files[1:])))
            file = ModuleFile(tree.root, files[0], needs, " ".join(map(str, stamps)))
            break
    indexed = any(tree.dependencies is not None for tree in trees)
    return ModuleFacts(
        name=name,
        loaded=loaded,
        changing=entry is not None and not entry.live,
        installed=file is not None if indexed else None,
        file=file,
        version=host.text(f"/sys/module/{name}/version"),
        source_version=host.text(f"/sys/module/{name}/srcversion"),
    )
