"""Which device nodes a card has, as a whole and in each of its chips or partitions."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from probes.facts import Unit
from probes.kernel import Kernel
from probes.nodes import DeviceNode, discovered_nodes, listed_nodes
from probes.profile import Node, Profile
from probes.root import HostRoot
from probes.vendors.reader import Partition


def own_nodes(
    function: HostRoot, kernel: Kernel, listed: Sequence[Node], minor: int | None
) -> tuple[DeviceNode, ...]:
    return tuple(listed_nodes(function, kernel, listed, minor) if listed else discovered_nodes(function))


def units_of(
    function: HostRoot,
    kernel: Kernel,
    listed: Sequence[Node],
    minors: Sequence[int],
    partitions: Sequence[Partition],
) -> tuple[Unit, ...]:
    """A unit for each partition, or else for each chip. Empty for an unpartitioned card with one chip."""
    if partitions:
        first = next(iter(minors), None)
        places = ((each, function.at(each.sysfs) if each.sysfs else function) for each in partitions)
        return tuple(Unit(own_nodes(place, kernel, listed, first), first, each.id) for each, place in places)
    chips = minors if len(minors) > 1 else ()
    return tuple(Unit(own_nodes(function, kernel, listed, minor), minor) for minor in chips)


def nodes_in(units: Iterable[Unit]) -> tuple[DeviceNode, ...]:
    return tuple(dict.fromkeys(node for unit in units for node in unit.nodes))


def minors_named(profile: Profile, paths: Iterable[str]) -> list[int]:
    """The minor numbers in those `paths` that match the profile's first per-device node with {minor}."""
    first = next((node.path for node in profile.nodes.per_device if "{minor}" in node.path), None)
    if first is None:
        return []
    pattern = re.compile("([0-9]{1,7})".join(map(re.escape, first.split("{minor}", 1))))
    return [int(found[1]) for path in paths if (found := pattern.fullmatch(path))]


def numbered_nodes(host: HostRoot, kernel: Kernel, profile: Profile) -> dict[int, tuple[DeviceNode, ...]]:
    """The nodes in /dev by minor number, for a vendor whose library or tool may map minors to cards."""
    numbered = [node for node in profile.nodes.per_device if "{minor}" in node.path and not node.sysfs]
    if not numbered or "minor" not in profile.attributes or profile.telemetry.kind not in ("library", "tool"):
        return {}
    minors = minors_named(profile, host.glob(numbered[0].path.replace("{minor}", "[0-9]*")))
    return {minor: tuple(listed_nodes(host, kernel, numbered, minor)) for minor in minors}
