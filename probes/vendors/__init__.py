"""One folder for each vendor, here or in an installed package. docs/vendor-packages.md lists its files.

Other code finds them here by name, and imports none itself. A library's worker imports this module, which
is why it imports little.
"""

from __future__ import annotations

import os
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

from probes.vendors.folders import PROFILE, Folder, Packages, find_packages, read_folder

__all__ = [
    "PROFILE",
    "Source",
    "apis",
    "files_named",
    "folders",
    "module_of",
    "packages",
    "shipped",
    "sources",
]

_HERE = os.path.dirname(__file__)


class Source(NamedTuple):
    """A source of readings: the module `<name>_<kind>.py` in any vendor's folder."""

    kind: str
    module: str
    installed: bool = False  # True if it comes from an installed package

    def load(self) -> ModuleType:
        if not self.installed:
            return import_module(self.module)
        from probes.vendors.guards import GuardedSource

        return GuardedSource(self.module)


@cache
def shipped() -> dict[str, Folder]:
    names = (name for name in sorted(os.listdir(_HERE)) if os.path.isfile(f"{_HERE}/{name}/{PROFILE}"))
    return {name: read_folder(f"{_HERE}/{name}", f"{__name__}.{name}") for name in names}


@cache
def packages() -> Packages:
    return find_packages(shipped())


def folders() -> dict[str, Folder]:
    return shipped() | packages().folders


def files_named(name: str) -> dict[str, str]:
    """By vendor, the path of that file in each folder that has it."""
    return {vendor: f"{each.path}/{name}" for vendor, each in folders().items() if name in each.files}


@cache
def module_of(vendor: str, name: str) -> ModuleType | None:
    """Imports a shipped vendor's module, if it has it. An installed package is called through `guards`."""
    folder = shipped().get(vendor)
    return import_module(f"{folder.module}.{name}") if folder and f"{name}.py" in folder.files else None


@cache
def apis() -> dict[str, str]:
    """The modules `<name>_api.py` in any vendor's folder, by the name that a profile gives in `check.api`."""
    return {name: module for folder in folders().values() for name, module in folder.apis.items()}


@cache
def sources() -> dict[str, Source]:
    """By the name that a profile gives in `telemetry.source`."""
    return {
        name: Source(kind, module, installed=folder.distribution is not None)
        for folder in folders().values()
        for name, (kind, module) in folder.sources.items()
    }
