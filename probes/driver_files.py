"""The files that belong to the loaded driver, and where a container wants them."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from probes.file_search import FileSearch, Stamps, Unusable
from probes.libraries import add_links, find_libraries
from probes.profile import Container
from probes.root import HostRoot
from probes.versions import LIBRARY_DIRECTORIES, Library, installations

# Where the loaders of RHEL and Debian look without a cache, so that no hook has to run ldconfig.
LOADER_DIRECTORIES = ("/usr/lib64", f"/usr/lib/{os.uname().machine}-linux-gnu")
# Where `imageLinks` go. Debian's loader tries /usr/lib last, so an image's own link still wins.
_BEHIND_THE_IMAGE = ("/usr/lib64", "/usr/lib")
PROGRAM_DIRECTORIES = (
    *("/usr/bin", "/bin", "/usr/local/bin", "/usr/sbin", "/sbin", "/usr/local/sbin"),
    *("/opt/bin", "/run/current-system/sw/bin"),  # Flatcar, NixOS
)
_DATA_DIRECTORIES = (
    "/etc",
    "/usr/local/share",
    "/usr/share",
    "/run/opengl-driver/etc",
    "/run/opengl-driver/share",
)
_FIRMWARE_PATH = "/sys/module/firmware_class/parameters/path"
_MINOR_VERSION = re.compile(r"\.so\.[0-9]+\.[0-9]")


class DriverFile(Struct, frozen=True, cache_hash=True):
    host_path: str
    container_path: str
    lasting: bool  # the same host path will be right after an upgrade and a reboot
    socket: bool = False
    library: str | None = None  # the library's real file name, if this is one of its names


class Installed(Struct, frozen=True):
    files: tuple[DriverFile, ...]
    unusable: tuple[Unusable, ...]
    stamps: Stamps


def search_driver(
    host: HostRoot,
    driver_root: str | None,
    wanted: Container,
    version: str | None,
    anchor: Library | None,
    more: Sequence[str] = (),
) -> Installed:
    """Finds the driver's files. `anchor` is a known library of it, and `more` are extra directories."""
    root, prefix = installations(host, driver_root)[0]
    search = FileSearch(host, root)
    finder = _Finder(host, search, prefix, wanted, version)
    directories = [prefix + directory for directory in (*LIBRARY_DIRECTORIES, *more)]
    if anchor and anchor.root == root:
        directories.append(os.path.dirname(anchor.path))
    files = (*finder.libraries(directories), *finder.programs(), *finder.others(), *finder.sockets())
    return Installed(files, search.unusable, search.stamps)


def find_driver_files(
    host: HostRoot, driver_root: str | None, wanted: Container, version: str | None, anchor: Library | None
) -> tuple[DriverFile, ...]:
    return search_driver(host, driver_root, wanted, version, anchor).files


class _Finder(Struct, frozen=True):
    host: HostRoot
    search: FileSearch
    prefix: str  # the directory that a cloud's installer uses, or empty
    wanted: Container
    version: str | None

    def libraries(self, directories: Sequence[str]) -> Iterator[DriverFile]:
        wanted = self.wanted
        if not (patterns := self._fill(wanted.libraries)):
            return
        names = find_libraries(self.search, directories, patterns, self._fill(wanted.follow), self.version)
        linked = {
            real for name, places in names.items() if not _MINOR_VERSION.search(name) for _, real in places
        }
        for name, places in sorted(add_links(names, wanted.links).items()):
            # Prefer a symlink's path, which survives an upgrade, to its versioned target libfoo.so.1.2.
            sources = [
                (host_path, lasting and not (real in linked and _MINOR_VERSION.search(host_path)), real)
                for path, real in places
                for host_path, lasting in [self._source(path, real)]
            ]
            host_path, lasting, real = max(sources, key=lambda source: source[1])
            targets = _BEHIND_THE_IMAGE if name in wanted.image_links else LOADER_DIRECTORIES
            for target in (*targets, *wanted.library_path):
                yield DriverFile(host_path, f"{target}/{name}", lasting, library=os.path.basename(real))

    def programs(self) -> Iterator[DriverFile]:
        directories = (self.prefix + each for each in PROGRAM_DIRECTORIES)
        patterns = (*self.wanted.programs, *self.wanted.optional_programs)
        for name, path, real in self._first(directories, patterns):
            # Keep sbin programs in /usr/sbin too, since one program may run another by absolute path.
            for target in ("/usr/bin", "/usr/sbin") if path.endswith(f"/sbin/{name}") else ("/usr/bin",):
                yield self._file(path, real, f"{target}/{name}")

    def others(self) -> Iterator[DriverFile]:
        prefix, wanted = self.prefix, self.wanted
        data = [prefix + each for each in (*_DATA_DIRECTORIES, *(("/share", "") if prefix else ()))]
        groups = [(target, data, patterns) for target, patterns in wanted.data.items()]
        groups += [("", [prefix], wanted.in_place), ("/lib/firmware", self._firmware(), wanted.firmware)]
        for target, directories, patterns in groups:
            for name, path, real in self._first(directories, patterns):
                yield self._file(path, real, f"{target}/{name}")

    def sockets(self) -> Iterator[DriverFile]:
        search = self.search
        for path in self.wanted.sockets:
            real, found = search.watch(path).path, search.inside.stat(path, follow=False)
            if found is None or not search.inside.exists(path):
                continue
            # Anyone can make a name in /tmp, and then swap it for a link to any directory of the host.
            if path.startswith("/tmp/") and (
                stat.S_ISLNK(found.st_mode) or (self.host.live and found.st_uid)
            ):
                search.reject(path, "is a link or is not root's", "Remove it, and start its daemon as root.")
            else:
                yield DriverFile(search.top + real, path, lasting=False, socket=True)

    def _firmware(self) -> list[str]:
        """The firmware directories, in the kernel's search order."""
        release = self.host.text("/proc/sys/kernel/osrelease")
        usual = [f"/lib/firmware{each}" for each in (f"/updates/{release}", "/updates", f"/{release}", "")]
        if self.prefix:
            return [self.prefix + each for each in (*usual, "/firmware")] + usual
        configured = self.host.text(_FIRMWARE_PATH) if self.wanted.firmware and not self.search.top else None
        return [*filter(None, [configured]), *usual, "/usr/lib/firmware"]

    def _first(self, directories: Iterable[str], patterns: Iterable[str]) -> Iterator[tuple[str, str, str]]:
        """Yields each matching name, its path in the first directory that has it, and the resolved path."""
        found: set[str] = set()
        seen: set[str] = set()
        for directory in directories if (usable := self._fill(patterns)) else ():
            if (place := self.search.inside.at(directory or "/").path) in seen:
                continue
            seen.add(place)
            for name in self.search.glob(directory, usable):
                if name not in found and (real := self.search.resolve(path := f"{directory}/{name}")):
                    found.add(name)
                    yield name, path, real

    def _fill(self, patterns: Iterable[str]) -> list[str]:
        usable = (each for each in patterns if self.version or "{version}" not in each)
        return [each.format(version=self.version) for each in usable]

    def _file(self, path: str, real: str, container_path: str) -> DriverFile:
        host_path, lasting = self._source(path, real)
        return DriverFile(host_path, container_path, lasting)

    def _source(self, path: str, real: str) -> tuple[str, bool]:
        """The host path to mount, and whether it stays valid after an upgrade and a reboot."""
        named, resolved = self.search.top + path, self.search.top + real
        # Runtimes resolve symlinks from the host's root, which breaks a driver container's absolute links.
        same = not self.search.top or self.host.at(named).path == self.host.at(resolved).path
        return (named, True) if same and (self.version or "\0") not in named else (resolved, False)
