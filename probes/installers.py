"""Drivers that another program installs: where they are, and whether that program is at work."""

from __future__ import annotations

import fcntl
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import BinaryIO

from msgspec import Struct
from msgspec.structs import replace

from probes.globs import matches
from probes.profile import Driver, DriverRoot
from probes.root import HostRoot

_LOCKED = b"locked\n"


class FoundRoot(Struct, frozen=True):
    root: DriverRoot
    unready: str | None  # the evidence, if its installer has not finished


def find_root(host: HostRoot, driver: Driver, configured: str | None) -> FoundRoot | None:
    """The configured driver root, or else the first in use. None if the driver is the host's own."""
    if configured is not None:
        path = configured.rstrip("/")
        if not path:
            return None
        root = next((root for root in driver.roots if root.path == path), DriverRoot(path))
        return FoundRoot(root, _unready(host, root) if host.names(path) else f"{path} is missing or empty")
    for root in driver.roots:
        # Operators leave empty directories there, and the container toolkit its own files, so prefer `signs`.
        in_use = any(map(host.exists, root.signs)) if root.signs else host.names(root.path)
        if in_use or (root.lock_file and _is_locked(host, root.lock_file)):
            return FoundRoot(root, _unready(host, root))
    return None


def _is_locked(host: HostRoot, path: str) -> bool:
    """Whether a process holds an flock on the file, which itself outlives the installer.

    A file that cannot be opened counts as locked.
    """

    def test(file: BinaryIO) -> bytes:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return _LOCKED
        return file.read(len(_LOCKED))  # a snapshot keeps the answer as the file's content

    return host.exists(path) and host.excerpt(path, test) in (_LOCKED, None)


def _unready(host: HostRoot, root: DriverRoot) -> str | None:
    if root.ready_file and not host.exists(root.ready_file):
        return f"{root.path} is in use and {root.ready_file} does not exist"
    if root.status_file and host.exists(root.status_file) and host.text(root.status_file) != "Ready":
        return f"{root.status_file} does not read Ready"
    return None


def paused_by_file(host: HostRoot, driver: Driver, *, loaded: bool = False) -> str | None:
    for pause in driver.pauses:
        if pause.file and not (loaded and pause.until_loaded) and host.exists(pause.file):
            return f"{pause.work} ({pause.file} exists)"
    return None


def is_repartitioning(driver: Driver, labels: Mapping[str, str]) -> bool:
    pauses = tuple(pause for pause in driver.pauses if pause.changes == "partitions")
    return bool(pauses and labels and pausing_labels(replace(driver, pauses=pauses), labels))


def pausing_labels(driver: Driver, labels: Mapping[str, str], *, loaded: bool = False) -> dict[str, str]:
    """The Node labels that say an installer is at work, each with a sentence that says so."""
    return {
        key: f"{pause.work} (the Node has {key}={value})"
        for pause in driver.pauses
        if not (loaded and pause.until_loaded)
        for key, value in sorted(labels.items())
        if pause.label and fnmatchcase(key, pause.label) and matches(value, pause.values)
    }
