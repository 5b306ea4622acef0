"""Finds the vendors' folders that installed packages hold, without importing any of them."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec
from typing import NamedTuple

PROFILE = "profile.yaml"
GROUP = "accelnode.vendors"
_SOURCE_KINDS = ("library", "tool", "sysfs")
# Ignored in an installed package: these files change the chart, or how other vendors' hosts are treated.
_ONLY_SHIPPED = (
    *("chart.yaml", "counters.csv", "counter_fields.yaml"),
    *("hami.py", "plugin_config.py", "rdma_stack.yaml"),
    *("label_rules.py", "mig_config.py"),
)


class Folder(NamedTuple):
    path: str
    module: str
    files: tuple[str, ...]
    distribution: str | None = None  # None for a shipped vendor

    @property
    def sources(self) -> dict[str, tuple[str, str]]:
        """By source name, its kind and its module."""
        return {
            file.removesuffix(f"_{kind}.py").replace("_", "-"): (kind, f"{self.module}.{file[:-3]}")
            for file in self.files
            for kind in _SOURCE_KINDS
            if file.endswith(f"_{kind}.py")
        }

    @property
    def apis(self) -> dict[str, str]:
        files = (file for file in self.files if file.endswith("_api.py"))
        return {file.removesuffix("_api.py"): f"{self.module}.{file[:-3]}" for file in files}


class Unusable(NamedTuple):
    """A package that is left out."""

    vendor: str
    distribution: str
    cause: str


class Packages(NamedTuple):
    folders: dict[str, Folder]  # by vendor
    unusable: list[Unusable]

    @property
    def names(self) -> set[str]:
        return {*self.folders, *(each.vendor for each in self.unusable)}


def read_folder(path: str, module: str, distribution: str | None = None) -> Folder:
    files = (name for name in sorted(os.listdir(path)) if not (distribution and name in _ONLY_SHIPPED))
    return Folder(path, module, tuple(files), distribution)


def find_packages(shipped: Mapping[str, Folder]) -> Packages:
    found = Packages({}, [])
    for distribution, path in sorted(_declaring_distributions().items()):
        # Imported only now: it takes 20 ms and over a MiB, and most hosts have no such package.
        from importlib.metadata import Distribution

        try:
            entries = Distribution.at(path).entry_points.select(group=GROUP)
        except (OSError, ValueError, TypeError) as error:
            cause = f"{path}/entry_points.txt cannot be read: {error}"
            found.unusable.append(Unusable(distribution, distribution, cause))
            continue
        for entry in entries:
            vendor = entry.name.lower()
            try:
                folder = read_folder(_directory_of(entry.value), entry.value, distribution)
                cause = next(_clashes(vendor, folder, {**shipped, **found.folders}), "")
            except (OSError, ImportError, ValueError) as error:
                cause = str(error)
            if cause:
                found.unusable.append(Unusable(vendor, distribution, cause))
            else:
                found.folders[vendor] = folder
    return found


def _declaring_distributions() -> dict[str, str]:
    """The metadata path of each distribution with our entry-point group. The first on sys.path wins."""
    found: dict[str, str] = {}
    for directory in filter(os.path.isdir, sys.path):
        with suppress(OSError):
            for name in os.listdir(directory):
                if name.endswith((".dist-info", ".egg-info")) and _mentions_group(f"{directory}/{name}"):
                    found.setdefault(name.rpartition(".")[0].partition("-")[0], f"{directory}/{name}")
    return found


def _mentions_group(metadata: str) -> bool:
    with suppress(OSError), open(f"{metadata}/entry_points.txt", "rb") as file:
        return f"[{GROUP}]".encode() in file.read()
    return False


def _directory_of(module: str) -> str:
    if not re.fullmatch(r"\w+(\.\w+)*", module):
        raise ImportError(f"its entry point must name a package, and not {module!r}")
    top, *below = module.split(".")
    spec = find_spec(top)  # given a dotted name, it would import the parents
    places = (os.path.join(each, *below) for each in (spec and spec.submodule_search_locations) or ())
    if not (directories := list(filter(os.path.isdir, places))):
        raise ImportError(f"its entry point names {module}, and no such package is installed")
    return directories[0]


def _clashes(vendor: str, folder: Folder, others: Mapping[str, Folder]) -> Iterator[str]:
    if PROFILE not in folder.files:
        yield f"{folder.path} has no {PROFILE}"
    if vendor in others:
        yield f"{others[vendor].distribution or 'accelnode'} already has a vendor named {vendor}"
    for name, other in others.items():
        for source in sorted(folder.sources.keys() & other.sources.keys()):
            yield f"{name} already has a source of readings named {source}"
        for api in sorted(folder.apis.keys() & other.apis.keys()):
            yield f"{name} already has a check API named {api}"
