"""How the driver's files reach a container: by CDI, as mounts, or through the vendor's own runtime."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from agent.allocation.offer import CdiDevice, CdiHook, CdiSpec, Mount, Offer
from agent.decide.ids import unit_ids
from agent.decide.partitions import partitions_of
from agent.persistence.memory import Card
from probes.cdi import DIRECTORIES
from probes.driver_files import LOADER_DIRECTORIES, DriverFile
from probes.facts import VendorFacts
from probes.nodes import DeviceNode
from probes.runtime import Runtime
from probes.vendors import module_of

Way = Literal["cdi", "mounts", "runtime"]


def cdi_spec(vendor: VendorFacts, cards: Mapping[str, Card]) -> CdiSpec | None:
    devices = _with_unique_names(list(_cdi_devices(vendor, cards)), cards)
    if not devices or not _complete(vendor.shared_nodes):
        return None
    shared = tuple(node.path for node in vendor.shared_nodes if node.usable)
    hooks = cdi_hooks(vendor)
    mounts, env = _files(vendor, lasting_only=False, hooked=bool(hooks))
    kind, env = f"accelnode.io/{vendor.name}", {**_idle_env(vendor), **env}
    return CdiSpec(kind, devices, shared, mounts, env, hooks, vendor.renamed_nodes)


def cdi_hooks(vendor: VendorFacts) -> tuple[CdiHook, ...]:
    """The vendor's CDI hooks. Empty unless they are enabled and their release has no known escape bug."""
    hooks, program, version = vendor.profile.container.hooks, vendor.hook_program, vendor.driver.version
    if not (hooks and program and version) or _release(program.version or "") < _release(hooks.oldest):
        return ()
    variables = {"version": version, "libraries": LOADER_DIRECTORIES[0]}
    commands = (tuple(word.format_map(variables) for word in command) for command in hooks.commands)
    return tuple(CdiHook(program.path, command, hooks.env) for command in commands)


def _release(version: str) -> tuple[list[int], bool]:
    """A sort key for versions, in which a release candidate such as 1.17.8-rc.1 precedes its release."""
    numbers, *candidate = re.split("[-~]", version, maxsplit=1)
    return [int(number) for number in re.findall("[0-9]+", numbers)], not candidate


def _cdi_devices(vendor: VendorFacts, cards: Mapping[str, Card]) -> Iterator[CdiDevice]:
    # Excluded cards and display cards keep their index, so that excluding a card does not make an index
    # refer to a different card.
    roles, usable = {card.role for card in vendor.cards}, vendor.cards
    numbered = [
        d for d in vendor.devices if d.role == "display" or (d.role in roles and (d.managed or d.excluded))
    ]
    for index, device in enumerate(numbered):
        nodes = tuple(node.path for node in device.nodes if node.usable)
        card = cards.get(str(device.address), Card(vendor.name))
        if nodes and device in usable and not device.virtual and _complete(device.nodes):
            # If the profile knows the minor numbers, use them as names, as the vendor's tools do.
            by_minor = "minor" in vendor.profile.attributes and len(device.minors) == max(
                len(device.units), 1
            )
            first = str(index) if not by_minor else None if device.units else str(device.minors[0])
            names = first, str(device.address), card.id, device.identity.uuid, *device.rdma_devices
            ids = unit_ids(card) if len(unit_ids(card)) == len(device.units) else []
            yield CdiDevice(tuple(name for name in dict.fromkeys(names) if name and name not in ids), nodes)
            for number, (name, unit) in enumerate(zip(ids, device.units, strict=False)):
                place = str(unit.minor) if by_minor else f"{index}:{number}"
                own = tuple(node.path for node in unit.nodes if node.usable)
                yield CdiDevice(tuple(dict.fromkeys((place, name))), own, whole=False)
            for number, part in enumerate(partitions_of(device, card) or ()):
                if part.nodes:
                    known_as = f"{index}:{number}", part.uuid, part.key
                    yield CdiDevice(known_as, (*nodes, *part.nodes), whole=False)


def _with_unique_names(devices: Sequence[CdiDevice], cards: Mapping[str, Card]) -> tuple[CdiDevice, ...]:
    """Drops duplicate names, for which a runtime rejects the whole spec. An id wins over an index."""
    counts = Counter(name for device in devices for name in device.names) + Counter(["all"])
    if max(counts.values()) == 1:
        return tuple(devices)
    ids = {name for card in cards.values() for name in (card.id, *unit_ids(card))}
    # The first of a device's names is its index.
    claims = Counter(name for device in devices for name in device.names[1:]) + Counter(["all"])
    return tuple(
        replace(
            device,
            names=tuple(
                name
                for place, name in enumerate(device.names)
                if counts[name] == 1 or (place and name in ids and claims[name] == 1)
            ),
        )
        for device in devices
    )


def _complete(nodes: Iterable[DeviceNode]) -> bool:
    """Whether all required device nodes are usable. A container should not start without one."""
    return all(node.usable or not node.required for node in nodes)


def by_mounts(vendor: VendorFacts) -> tuple[tuple[Mount, ...], dict[str, str]]:
    """The mounts and variables for delivery without CDI, limited to paths that survive a driver upgrade.

    The kubelet replays the Allocate response after a reboot, perhaps under another driver version.
    """
    return _files(vendor, lasting_only=True)


def _files(
    vendor: VendorFacts, *, lasting_only: bool, hooked: bool = False
) -> tuple[tuple[Mount, ...], dict[str, str]]:
    """The mounts, and the variables that point at them."""
    container = vendor.profile.container
    # A file cannot be mounted inside a read-only directory. And hooks choose a library through the loader's
    # cache, which LD_LIBRARY_PATH would overrule.
    taken = (*(target for _, target in vendor.mounts), *(container.library_path if hooked else ()))
    mounts, targets = _mounts(vendor.files, taken, lasting_only)
    home = LOADER_DIRECTORIES[0]
    env = {key: home for key, name in container.library_env.items() if f"{home}/{name}" in targets}
    return (*(Mount(*pair) for pair in vendor.mounts), *mounts), env


@lru_cache(maxsize=16)  # there are hundreds of files, and they are the same in every decision
def _mounts(
    files: tuple[DriverFile, ...], taken: tuple[str, ...], lasting_only: bool
) -> tuple[tuple[Mount, ...], frozenset[str]]:
    below = tuple(f"{directory}/" for directory in taken)
    mounts = tuple(
        Mount(file.host_path, file.container_path, writable=file.socket)
        for file in files
        if (file.lasting or not lasting_only) and not file.container_path.startswith(below)
    )
    return mounts, frozenset(mount.container_path for mount in mounts)


def _idle_env(vendor: VendorFacts) -> Mapping[str, str]:
    """Variables that tell the vendor's runtime to inject nothing.

    A pod may still run under that runtime, which would conflict with the files that we deliver.
    """
    runtime = vendor.profile.container.runtime
    return runtime.idle_env if runtime and vendor.has_runtime and vendor.files else {}


def _channels_env(vendor: VendorFacts) -> dict[str, str]:
    """The variable that lists the IMEX channels for the vendor's runtime, as the vendor's plugin sets it."""
    usable = [str(channel) for channel, node in vendor.imex_channels.items() if node.usable]
    names = module_of(vendor.name, "imex") if usable else None
    return {names.RUNTIME_VARIABLE: ",".join(usable)} if names else {}


def runs_by_default(vendor: VendorFacts, runtime: Runtime | None) -> bool:
    own = vendor.profile.container.runtime
    if own is None or runtime is None:
        return False
    program = os.path.basename(runtime.default_program or "")
    return runtime.default_handler == own.name or any(os.path.basename(p) == program for p in own.programs)


class Delivery(Struct, frozen=True):
    wanted: Way | Literal["auto"]
    runtime: Runtime | None
    cdi_directory: str | None  # as the host names it; None while specs cannot be written

    @property
    def reads_our_specs(self) -> bool | None:
        if self.cdi_directory is None:
            return False
        if self.runtime is None or not self.runtime.cdi:
            return self.runtime.cdi if self.runtime else None
        read = {each.removeprefix("/var").rstrip("/") for each in self.runtime.cdi_directories or DIRECTORIES}
        return self.cdi_directory.removeprefix("/var") in read

    def way(self, vendor: VendorFacts) -> Way:
        if self.wanted != "auto":
            return self.wanted
        if runs_by_default(vendor, self.runtime):
            return "runtime"
        # A runtime without CDI silently starts the container without devices, so if unsure use mounts.
        return "cdi" if self.reads_our_specs and vendor.files else "mounts"

    def equip(self, offer: Offer, vendor: VendorFacts, spec: CdiSpec | None) -> Offer:
        """Adds to the offer what its way of delivery needs: variables, mounts or a CDI kind."""
        way, runtime = self.way(vendor), vendor.profile.container.runtime
        if way == "runtime":
            env = {**offer.env, **(runtime.env if runtime else {}), **_channels_env(vendor)}
            return replace(offer, env=env, mounts=tuple(Mount(*pair) for pair in vendor.mounts))
        offer = replace(offer, env={**offer.env, **_idle_env(vendor)})
        if way == "cdi" and spec:
            return replace(offer, cdi_kind=spec.kind)
        mounts, env = by_mounts(vendor)
        return replace(offer, mounts=mounts, env={**offer.env, **env})
