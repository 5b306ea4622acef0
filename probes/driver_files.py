"""The libraries, programs and firmware that belong to the loaded driver, and where a container wants them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from probes.profile import Container
from probes.root import HostRoot
from probes.versions import LIBRARY_DIRECTORIES, Library, installations

# Where the loaders of RHEL and Debian look without a cache, so that no hook has to run ldconfig.
_LOADER_DIRECTORIES = ("/usr/lib64", f"/usr/lib/{os.uname().machine}-linux-gnu")
_PROGRAM_DIRECTORIES = ("/usr/bin", "/bin", "/usr/local/bin")
_FIRMWARE_DIRECTORIES = ("/lib/firmware/updates", "/lib/firmware")


class DriverFile(Struct, frozen=True):
    host_path: str
    container_path: str
    lasting: bool  # the same host path will be right after an upgrade and a reboot
    socket: bool = False


def find_driver_files(
    host: HostRoot, driver_root: str | None, wanted: Container, version: str | None, anchor: Library | None
) -> tuple[DriverFile, ...]:
    """`anchor` is one library of the driver. The others are beside it, wherever a distribution put it."""
    root, prefix = installations(host, driver_root)[0]
    search = _Search(host, root, version)
    directories = [prefix + directory for directory in LIBRARY_DIRECTORIES]
    if anchor and anchor.root == root:
        directories.insert(0, os.path.dirname(anchor.path))
    files = [
        *search.libraries(directories, wanted.libraries),
        *search.first([prefix + each for each in _PROGRAM_DIRECTORIES], wanted.programs, "/usr/bin"),
        *search.first([prefix + each for each in _FIRMWARE_DIRECTORIES], wanted.firmware, "/lib/firmware"),
        *search.sockets(wanted.sockets),
    ]
    return tuple(files)


class _Search:
    def __init__(self, host: HostRoot, root: str, version: str | None) -> None:
        self._host = host
        self._top = root.rstrip("/")
        self._inside = host.nested(root)
        self._version = version

    def libraries(self, directories: Sequence[str], patterns: Iterable[str]) -> Iterator[DriverFile]:
        """From the first directory that has any. A later one would hold the 32-bit copies."""
        home, libraries = next(
            ((each, found) for each in directories if (found := self._matches(each, patterns))), ("", [])
        )
        files = {self._inside.at(f"{home}/{name}").path for name in libraries}
        chosen: dict[str, DriverFile] = {}
        for directory in dict.fromkeys((home, *directories)):
            for name in self._links(directory, libraries, files):
                if name not in chosen or not chosen[name].lasting:
                    chosen[name] = self._file(f"{directory}/{name}", name)
        for name, file in sorted(chosen.items()):
            yield from (replace(file, container_path=f"{target}/{name}") for target in _LOADER_DIRECTORIES)

    def first(self, directories: Iterable[str], patterns: Iterable[str], target: str) -> Iterator[DriverFile]:
        found: dict[str, str] = {}
        for directory in directories:
            for name in self._matches(directory, patterns):
                found.setdefault(name, f"{directory}/{name}")
        return (self._file(path, f"{target}/{name}") for name, path in found.items())

    def sockets(self, paths: Iterable[str]) -> Iterator[DriverFile]:
        for path in filter(self._inside.exists, paths):
            yield DriverFile(self._top + self._inside.at(path).path, path, lasting=False, socket=True)

    def _matches(self, directory: str, patterns: Iterable[str]) -> list[str]:
        here = self._inside.at(directory)
        usable = (each for each in patterns if self._version or "{version}" not in each)
        names = (name for each in usable for name in here.glob(each.format(version=self._version)))
        return [name for name in dict.fromkeys(names) if here.exists(name)]

    def _links(self, directory: str, libraries: list[str], files: set[str]) -> Iterator[str]:
        """Every name here for `files`: their own, the SONAMEs that ldconfig linked, and those for linkers."""
        here = self._inside.at(directory)
        stems = [f"{os.path.basename(name).partition('.so')[0]}*" for name in libraries]
        for below in sorted({os.path.dirname(name) for name in libraries}):
            names = (os.path.join(below, name) for name in here.names(below or ".", *stems) or ())
            yield from (name for name in names if here.at(name).path in files)

    def _file(self, path: str, container_path: str) -> DriverFile:
        named, resolved = self._top + path, self._top + self._inside.at(path).path
        # A runtime follows links from the host's root, where an absolute one of a driver container is wrong.
        if self._host.at(named).path == self._host.at(resolved).path and (self._version or "\0") not in named:
            return DriverFile(named, container_path, lasting=True)
        return DriverFile(resolved, container_path, lasting=False)
