"""Cuts host files that people and other programs write down to the parts that the probes use.

Any of them may hold a secret, so each function here works from an allowlist, never a denylist.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping

import msgspec

from probes.cdi import DIRECTORIES
from probes.facts import HostFacts
from probes.globs import matching
from probes.modprobe_config import blacklist_argument, outline_file, split_directives
from probes.recording import Entry, Link
from probes.root import MAX_LINKS
from probes.text import real_name, safe_text

_IOMMU_ARGUMENTS = ("iommu=pt", "iommu.passthrough=1")  # the ones that probes.pcie checks for
_NUMBER_FIELD = re.compile(r"(?m)^[ \t]*\w+[ \t]*:[ \t]*[0-9]+[ \t]*$")

Entries = Mapping[str, Entry]


def reduce_host_files(recorded: Entries, facts: HostFacts) -> dict[str, Entry]:
    files = _Files(recorded)
    kept = {name: kernel_arguments(text) for name, text in files.texts(files.named("*proc/cmdline"))}
    for name, text in files.texts([*files.named("*etc/ld.so.conf"), *files.inside("*etc/ld.so.conf.d")]):
        lines = (line.partition("#")[0].strip() for line in text.splitlines())
        kept[name] = _lines(line for line in lines if line.startswith("/"))
    for name, text in files.texts(files.named("proc/driver/*/params")):  # they repeat a module's options
        kept[name] = _lines(_NUMBER_FIELD.findall(text))
    for name, _ in files.texts(["etc/os-release"]):
        kept[name] = _lines(f'{key}="{value}"' for key, value in facts.platform.os_release.items())
    roots = (vendor.root.root for vendor in facts.vendors if vendor.root)
    for name, text in files.texts(root.status_file for root in roots if root.status_file):
        kept[name] = "Ready\n" if text.strip() == "Ready" else "redacted\n"
    kept |= _cdi_specs(files, facts)
    entries = {**recorded, **{name: os.fsencode(real_name(text)) for name, text in kept.items()}}
    return entries | {name: outline_file(data) for name, data in files.contents(files.inside("*modprobe.d"))}


def kernel_arguments(command_line: str) -> str:
    kept = []
    for word in command_line.split():
        if word in _IOMMU_ARGUMENTS:
            kept.append(word)
        elif blacklist := blacklist_argument(word):
            kept.append(f"{blacklist[0]}={','.join(blacklist[1])}")
    return " ".join(kept) + "\n"


def given_to_modules(recorded: Entries) -> set[str]:
    """The values of options and the words of `install` rules, which a failed load's evidence may quote."""
    files = _Files(recorded)
    words = [
        word
        for _, text in files.texts(files.named("*proc/cmdline"))
        for word in re.findall(r'(?<!\S)[-\w]+\.[-\w.]+=("[^"]*"|\S+)', text)
    ]
    for _, data in files.contents(files.inside("*modprobe.d")):
        for _, (command, _, *rest) in split_directives(data):
            if command in ("options", "install"):
                words += [re.sub(r"^[-\w]+=", "", word) for word in rest]
    return {part for word in words for part in (word, *re.split(r"""[\s"'`;|&()<>=,]""", word))}


def _cdi_specs(files: _Files, facts: HostFacts) -> dict[str, str]:
    nodes: dict[str, list[object]] = {
        name: [] for directory in DIRECTORIES for name, _ in files.contents(files.children(directory))
    }
    for pin in facts.pinned_majors:
        nodes.get(files.resolve(pin.spec), []).append({"path": pin.node, "major": pin.major})
    return {
        name: msgspec.json.encode({"containerEdits": {"deviceNodes": pins}}).decode() + "\n"
        for name, pins in nodes.items()
    }


def _lines(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


class _Files:
    """Looks up recorded files by path.

    A recording stores content under a symlink's target, such as a file in /etc/alternatives, so paths are
    resolved first.
    """

    def __init__(self, entries: Entries) -> None:
        self._entries = entries

    def named(self, pattern: str) -> list[str]:
        """Returns the entries that match `pattern`. A leading * also matches inside driver roots."""
        return matching(self._entries, [pattern])

    def children(self, directory: str) -> list[str]:
        real = self.resolve(directory)
        return [name for name in self._entries if os.path.dirname(name) == real]

    def inside(self, pattern: str) -> list[str]:
        return [name for directory in self.named(pattern) for name in self.children(directory)]

    def contents(self, paths: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        for name in map(self.resolve, paths):
            if isinstance(data := self._entries.get(name), bytes):
                yield name, data

    def texts(self, paths: Iterable[str]) -> Iterator[tuple[str, str]]:
        return ((name, safe_text(data)) for name, data in self.contents(paths))

    def resolve(self, path: str) -> str:
        done, ahead, links = "", real_name(path).split("/")[::-1], 0
        while ahead:
            name = os.path.normpath(os.path.join(done, ahead.pop()))
            if isinstance(entry := self._entries.get(name), Link) and (links := links + 1) <= MAX_LINKS:
                ahead += entry.target.split("/")[::-1]
            else:
                done = name
        return done
