"""What modprobe would find: depmod's indexes, and the configuration that forbids modules."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cached_property, partial

from msgspec import Struct

from probes.kernel import module_name
from probes.root import HostRoot

# A file hides those of its name in the directories after it.
_CONFIG_DIRECTORIES = tuple(
    f"{base}/modprobe.d" for base in ("/etc", "/run", "/usr/local/lib", "/usr/lib", "/lib")
)
_INDEXES = ("modules.dep", "modules.alias", "modules.builtin")
_MODULE_FILE = re.compile(r"(\w[-\w]*)\.ko(\.\w+)?")

Aliases = tuple[tuple[str, str], ...]  # a pattern, and its module


class ModuleTree(Struct, frozen=True, dict=True):
    """One `/lib/modules/<release>`. It keeps the text of the indexes: a few lookups do not repay a parse."""

    root: str
    directory: str
    dependencies: str | None
    read_aliases: Callable[[], Aliases | None]
    builtin: frozenset[str]
    _found: dict[str, tuple[str, ...]] = {}

    @cached_property
    def pci_aliases(self) -> Aliases | None:
        """The largest index, which only a driver without a known name needs."""
        return self.read_aliases()

    def files(self, name: str) -> tuple[str, ...]:
        """The module's file, then those of all that it depends on. Empty if it is not installed."""
        if name not in self._found:
            self._found[name] = self._search(name)
        return self._found[name]

    def _search(self, name: str) -> tuple[str, ...]:
        text = self.dependencies or ""
        spelling = "[-_]".join(map(re.escape, module_name(name).split("_")))
        for found in re.finditer(rf"{spelling}\.ko(\.\w+)?:(.*)", text):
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
        directory = f"/lib/modules/{release}"
        indexes = host.nested(root).at(directory)
        stamps = (release, *(indexes.stamp(name) for name in _INDEXES))
        if root not in self._known or self._known[root][0] != stamps:
            dependencies, builtin = indexes.text("modules.dep"), indexes.text("modules.builtin")
            names = frozenset(filter(None, map(name_of_file, (builtin or "").split())))
            tree = ModuleTree(root, directory, dependencies, partial(self._aliases, indexes), names)
            self._known[root] = stamps, tree
        return self._known[root][1]

    def _aliases(self, indexes: HostRoot) -> Aliases | None:
        if (text := indexes.text("modules.alias")) is None:
            return None
        return tuple((alias, module_name(name)) for alias, name in self._alias.findall(f"\n{text}"))


def name_of_file(path: str) -> str | None:
    found = _MODULE_FILE.fullmatch(os.path.basename(path))
    return module_name(found[1]) if found else None


class ModprobeConfig(Struct, frozen=True):
    forbidden: Mapping[str, str]  # module -> where that is said
    options: Mapping[str, str]
    renamed: frozenset[str]  # a rule loads these from a file of another name, as with Debian's nvidia-current


def read_modprobe_config(host: HostRoot) -> ModprobeConfig:
    forbidden: dict[str, str] = {}
    options: dict[str, str] = {}
    renamed = set()
    for place, (command, name, *rest) in _directives(host):
        disabled = command == "install" and bool(rest) and os.path.basename(rest[0]) in ("true", "false")
        if command == "blacklist" or disabled or (command == "alias" and rest == ["off"]):
            forbidden.setdefault(module_name(name), place)
        elif command in ("install", "alias"):
            renamed.add(module_name(name))
        elif command == "options":
            options[module_name(name)] = " ".join([options.get(module_name(name), ""), *rest]).strip()
    for word in (host.text("/proc/cmdline") or "").split():
        key, _, names = word.partition("=")
        if module_name(key) in ("modprobe.blacklist", "module_blacklist"):
            forbidden |= {
                module_name(name): f"{key}= on the kernel command line" for name in names.split(",")
            }
    return ModprobeConfig(forbidden, options, frozenset(renamed))


def _directives(host: HostRoot) -> Iterator[tuple[str, list[str]]]:
    files: dict[str, str] = {}
    for directory in _CONFIG_DIRECTORIES:
        for path in host.glob(f"{directory}/[!.]*.conf"):
            files.setdefault(os.path.basename(path), path)
    for _, path in sorted(files.items()):
        pending = ""
        text = (host.read(path) or b"").decode("utf-8-sig", errors="replace")
        for number, line in enumerate(text.splitlines(), 1):
            if line.endswith("\\"):
                pending += line[:-1]
                continue
            words, pending = (pending + line).split(), ""
            if len(words) >= 2:
                yield f"{path}:{number}", words
