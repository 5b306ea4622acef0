"""A driver's libraries, found by their names and links alone."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

from probes.file_search import FileSearch
from probes.globs import matches
from probes.root import HostRoot

_64_BIT = re.compile(r"/(lib64|(x86_64|aarch64)-linux-gnu)(/|$)")
_32_BIT = re.compile(r"/(lib(x?32)|32|i[3-6]86-linux-gnu|arm-linux-gnu\w*)(/|$)")
_32_BIT_LOADER = "ld-linux.so.2"
# Where a system without ld.so.conf keeps drivers: NixOS, and Talos.
_UNLISTED = ("/run/opengl-driver/lib", "/usr/local/lib", "/usr/local/glibc/usr/lib")

Names = dict[str, list[tuple[str, str]]]  # a library name -> each path with that name, and its resolved file


def loader_directories(host: HostRoot) -> tuple[str, ...]:
    """The library directories in ld.so.conf, and those of systems that have no such file."""
    files = "/etc/ld.so.conf", *host.glob("/etc/ld.so.conf.d/*.conf")
    lines = (
        line.partition("#")[0].strip() for file in files for line in (host.text(file) or "").splitlines()
    )
    listed = [line.rstrip("/") for line in lines if line.startswith("/") and not _32_BIT.search(line)]
    return tuple(dict.fromkeys((*listed, *_UNLISTED)))


def find_libraries(
    search: FileSearch,
    directories: Sequence[str],
    patterns: Sequence[str],
    links: Sequence[str],
    version: str | None,
) -> Names:
    """Every name of each file that matches `patterns`. The `links` are followed to more directories."""
    places: dict[str, str] = {}  # keyed by resolved path, since /lib is usually /usr/lib
    for directory in directories:
        there = search.watch(directory)
        places.setdefault(there.path if there.exists(".") else directory, directory)
    existing = {real: named for real, named in places.items() if search.watch(named).exists(".")}
    suffix = version if version and any(version in pattern for pattern in patterns) else ""
    plain = [named for real, named in existing.items() if _is_plain_lib(search, real)]
    narrow = [each for each in plain if suffix and search.watch(each).exists(_32_BIT_LOADER)]
    for passed_over in (plain, narrow):
        names = _scan(
            search, [each for each in existing.values() if each not in passed_over], patterns, links
        )
        if any(name.endswith(suffix) for name in names):
            return names
    # Report broken links to the directories only if nothing was found, as they may then hide the driver.
    for real in places.keys() - existing.keys():
        search.explain(places[real])
    return names


def _is_plain_lib(search: FileSearch, directory: str) -> bool:
    """Whether this is a `lib` beside a 64-bit directory, and so may hold 32-bit files of the same names."""
    twin = search.watch(re.sub(r"/lib(?=/|$)", "/lib64", directory))
    multiarch = (search.watch(directory).exists(f"{machine}-linux-gnu") for machine in ("x86_64", "aarch64"))
    return not _64_BIT.search(directory) and ((twin.path != directory and twin.exists(".")) or any(multiarch))


def _scan(search: FileSearch, directories: list[str], patterns: Sequence[str], links: Sequence[str]) -> Names:
    file_patterns = [os.path.basename(pattern) for pattern in patterns]
    queue, known = list(directories), {search.watch(each).path for each in directories}
    homes: dict[str, str] = {}  # a library -> the first directory that has it
    files: set[str] = set()
    stems: set[str] = set()
    for directory in queue:
        for name in search.glob(directory, (*patterns, *links)):
            real = search.resolve(f"{directory}/{name}")
            if real is None or not (
                matches(name, patterns) or matches(os.path.basename(real), file_patterns)
            ):
                continue
            home, below = os.path.dirname(real), os.path.dirname(name)
            if homes.setdefault(_stem(real), home) != home:
                continue
            files.add(real)
            stems.update(os.path.join(below, f"{_stem(each)}.so*") for each in (name, real))
            if (top := home.removesuffix(f"/{below}") if below else home) not in known:
                known.add(top)
                queue.append(top)
    names: Names = {}
    for directory in queue if files else ():
        for name in search.glob(directory, (*sorted(stems), *links)):
            if (real := search.resolve(path := f"{directory}/{name}")) in files:
                names.setdefault(name, []).append((path, real))
    return names


def add_links(names: Names, links: Mapping[str, str]) -> Names:
    """Adds link names that programs expect, and that the host's packages or ldconfig may not have made."""
    added = {
        link: [place for name, places in names.items() if _stem(name) == stem for place in places]
        for link, stem in links.items()
    }
    return {link: places for link, places in added.items() if places} | names


def _stem(path: str) -> str:
    return os.path.basename(path).partition(".so")[0]
