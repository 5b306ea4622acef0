"""A search for files by name, which remembers what it could not use and can tell when it is out of date."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct

from probes.root import MAX_LINKS, HostRoot
from probes.text import real_name

_TICK_NS = 50_000_000  # file times are coarse: a second change this soon may get the first one's time
_REINSTALL = "Reinstall the package that it belongs to, or remove it if it is a leftover."

Stamp = tuple[int, int] | None  # inode and time of change


class Unusable(Struct, frozen=True):
    path: str
    cause: str
    remedy: str = _REINSTALL


class Stamps(Struct, frozen=True):
    """The stamps of the directories that a search depended on, by their paths in this process."""

    directories: Mapping[str, Stamp]
    taken_at: int

    def still_hold(self) -> bool:
        return all(
            _stamp(path) == stamp and (stamp is None or abs(stamp[1] - self.taken_at) > _TICK_NS)
            for path, stamp in self.directories.items()
        )


class FileSearch:
    """Searches below the host directory `root`. Paths and absolute symlinks are relative to it."""

    def __init__(self, host: HostRoot, root: str) -> None:
        self.top = root.rstrip("/")
        self.inside = host.nested(root)
        self._stamps: dict[str, Stamp] = {}
        self._visited: dict[str, HostRoot] = {}
        self._began = time.time_ns()
        self._unusable: dict[str, Unusable] = {}

    @property
    def stamps(self) -> Stamps:
        return Stamps(self._stamps, self._began)

    @property
    def unusable(self) -> tuple[Unusable, ...]:
        return tuple(each for _, each in sorted(self._unusable.items()))

    def reject(self, path: str, cause: str, remedy: str = _REINSTALL) -> None:
        self._unusable[path] = Unusable(self.top + path, cause, remedy)

    def watch(self, path: str) -> HostRoot:
        """Like `HostRoot.at`, and stamps the path so that a change to it invalidates the search."""
        if path not in self._visited:
            self._visited[path] = there = self.inside.at(path)
            self._stamps.setdefault(local := there.directory + real_name(there.path), _stamp(local))
        return self._visited[path]

    def names(self, directory: str, patterns: Iterable[str]) -> list[str]:
        names = self.watch(directory).names(".", *patterns)
        if names is None:
            self.explain(directory)
        return names or []

    def glob(self, directory: str, patterns: Iterable[str]) -> Iterator[str]:
        """Yields the matching relative paths, dangling links included. Each directory is listed once."""
        groups: dict[str, list[str]] = {}
        for pattern in patterns:
            groups.setdefault(os.path.dirname(pattern), []).append(os.path.basename(pattern))
        for parent, names in groups.items():
            for below in self.glob(directory, [parent]) if set(parent) & set("*?") else [parent]:
                yield from (os.path.join(below, name) for name in self.names(f"{directory}/{below}", names))

    def resolve(self, path: str) -> str | None:
        """The regular file that `path` is or leads to. Anything else is noted as unusable."""
        at, followed = path, False
        for _ in range(MAX_LINKS):
            here, name = self.watch(os.path.dirname(at)), os.path.basename(at)
            if (target := here.link(name)) is None:
                break
            at, followed = os.path.join(here.path, target), True
        else:
            self.reject(path, "is a link that leads in a circle")
            return None
        found, real = here.stat(name), os.path.join(here.path, name)
        if found and stat.S_ISREG(found.st_mode) and real_name(path + real).isprintable():
            return real
        if found is None:
            flaw = "is missing or cannot be reached"
        else:
            flaw = "has an unprintable name" if stat.S_ISREG(found.st_mode) else "is not a regular file"
        self.reject(path, f"is a link to {os.path.normpath(at)}, which {flaw}" if followed else flaw)
        return None

    def explain(self, directory: str) -> None:
        """Notes why a directory cannot be listed, unless it is simply absent."""
        path = os.path.normpath(directory)
        while (found := self.inside.stat(path, follow=False)) is None and path.strip("/"):
            path = os.path.dirname(path)
        if found is None or stat.S_ISREG(found.st_mode) or self.inside.names(path, "/") is not None:
            return
        if self.inside.exists(path):
            self.reject(path, "cannot be listed")
        # A snapshot records top-level links such as /lib64, but not always their targets.
        elif os.path.dirname(path) != "/":
            self.reject(path, "is a link that leads nowhere")


def _stamp(local: str) -> Stamp:
    try:
        found = os.lstat(local)
    except (OSError, ValueError):
        return None
    return found.st_ino, found.st_ctime_ns
