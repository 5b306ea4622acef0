"""The modules that are installed, from depmod's indexes."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import cache, cached_property, partial

from msgspec import Struct

from probes.install_rules import name_of_file
from probes.kernel import module_name
from probes.modprobe_config import ModprobeConfig, read_modprobe_config
from probes.root import HostRoot

__all__ = ["ModprobeConfig", "ModuleTree", "ModuleTrees", "name_of_file", "read_modprobe_config"]

_TREES = ("/lib/modules", "/run/booted-system/kernel-modules/lib/modules")  # the second is NixOS's
_INDEXES = ("modules.dep", "modules.alias", "modules.builtin")

Aliases = tuple[tuple[str, str], ...]  # a pattern, and its module


class ModuleTree(Struct, frozen=True, dict=True):
    """One `/lib/modules/<release>`. modules.dep is kept as text, as a few lookups do not repay parsing."""

    root: str
    directory: str
    dependencies: str | None
    read_aliases: Callable[[], Aliases | None]
    builtin: frozenset[str]
    _found: dict[str, tuple[str, ...]] = {}
    declaring: Callable[[str], tuple[str, ...]] = lambda _: ()  # the modules that have a name as their alias

    @cached_property
    def pci_aliases(self) -> Aliases | None:
        """The PCI entries of modules.alias. Read lazily, as only a driver without a known name needs them."""
        return self.read_aliases()

    def files(self, name: str) -> tuple[str, ...]:
        """The module's file, then those of all that it depends on. Empty if it is not installed."""
        if name not in self._found:
            self._found[name] = self._search(name)
        return self._found[name]

    def _search(self, name: str) -> tuple[str, ...]:
        text = self.dependencies or ""
        for found in re.finditer(rf"{_spelling(name)}\.ko(\.\w+)?:(.*)", text):
            start = text.rfind("\n", 0, found.start()) + 1
            own = text[start : found.start(2) - 1].strip()
            if name_of_file(own) == module_name(name):
                return tuple(os.path.join(self.directory, path) for path in (own, *found[2].split()))
        return ()

    def drivers_for(self, modalias: str) -> tuple[str, ...]:
        found = (name for pattern, name in self.pci_aliases or () if fnmatchcase(modalias, pattern))
        return tuple(dict.fromkeys(found))


class ModuleTrees:
    """Reads each tree again only when depmod has rewritten it."""

    def __init__(self, vendor_ids: frozenset[str]) -> None:
        # An alias for any vendor belongs to a generic driver, never to an accelerator's own.
        # A newline and not `^`: a pattern that starts with plain text is found ten times as fast.
        self._alias = re.compile(rf"\nalias (pci:v0000(?i:{'|'.join(vendor_ids)})\S*) +(\w[-\w]*)")
        self._known: dict[str, tuple[object, ModuleTree]] = {}

    def read(self, host: HostRoot, root: str, release: str | None) -> ModuleTree:
        if release is None:
            return ModuleTree(root, "/lib/modules", None, lambda: None, frozenset())
        inside, directories = host.nested(root), [f"{each}/{release}" for each in _TREES]
        directory = next(filter(inside.exists, directories), directories[0])
        indexes = inside.at(directory)
        stamps = (directory, *(indexes.stamp(name) for name in _INDEXES))
        if root not in self._known or self._known[root][0] != stamps:
            dependencies, builtin = indexes.texts(("modules.dep", "modules.builtin"), needed=_INDEXES)
            names = frozenset(filter(None, map(name_of_file, (builtin or "").split())))
            aliases, declaring = partial(self._aliases, indexes), cache(partial(_declaring, indexes))
            tree = ModuleTree(root, directory, dependencies, aliases, names, declaring=declaring)
            self._known[root] = stamps, tree
        return self._known[root][1]

    def _aliases(self, indexes: HostRoot) -> Aliases | None:
        if (text := indexes.text("modules.alias")) is None:
            return None
        return tuple((alias, module_name(name)) for alias, name in self._alias.findall(f"\n{text}"))


def _declaring(indexes: HostRoot, alias: str) -> tuple[str, ...]:
    names = re.findall(rf"\nalias {_spelling(alias)} +(\w[-\w]*)", f"\n{indexes.text('modules.alias')}")
    return tuple(map(module_name, names))


def _spelling(name: str) -> str:
    return "[-_]".join(map(re.escape, module_name(name).split("_")))
