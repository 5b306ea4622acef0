"""The driver as it is on disk, which an upgrade changes while the old one stays loaded."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import BinaryIO

from msgspec import Struct

from probes.compression import decompressed
from probes.root import HostRoot
from probes.unknown import Unreadable

_MAX_MODULE_BYTES = 512 << 20
_MODINFO = re.compile(rb"\0(version|srcversion|vermagic)=(\w[-\w.+~]{0,62})(?=[\0 ])")
_SIGNED = b"~Module signature appended~\n"
LIBRARY_DIRECTORIES = (
    *("/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu", "/usr/lib64", "/lib64", "/usr/lib", "/lib"),
)


class OnDisk(Struct, frozen=True):
    version: str | None = None
    signed: bool | None = None
    source_version: str | None = None
    kernel: str | None = None  # the release that it was built for


def read_module_file(root: HostRoot, path: str) -> OnDisk:
    found = inspect_module_file(root, path)
    return found if isinstance(found, OnDisk) else OnDisk()


def inspect_module_file(root: HostRoot, path: str) -> OnDisk | Unreadable:
    """Reads a module file's versions and signature itself, since modinfo cannot run in a snapshot."""
    summary = root.examine(path, _summarise)
    if isinstance(summary, Unreadable):
        return Unreadable(f"{path} cannot be read ({summary.why})")
    if not isinstance(summary, bytes) or not summary:
        return OnDisk()
    fields = {key.decode(): value.decode() for key, value in _MODINFO.findall(summary)}
    return OnDisk(
        fields.get("version"), summary.endswith(_SIGNED), fields.get("srcversion"), fields.get("vermagic")
    )


def _summarise(file: BinaryIO) -> bytes:
    fields: dict[bytes, bytes] = {}
    tail = b""
    try:
        for piece in decompressed(file, _MAX_MODULE_BYTES):
            window = tail + piece
            fields = dict(_MODINFO.findall(window)[::-1]) | fields  # the first of each
            tail = window[-128:]
    except OverflowError:
        return b""
    kept = b"".join(b"\0%b=%b" % field for field in sorted(fields.items())) + b"\0"
    return kept + (_SIGNED if tail.endswith(_SIGNED) else b"") if tail else b""


class Library(Struct, frozen=True):
    root: str  # the directory to chroot into before loading it
    path: str  # from there, with no symlink in it

    @property
    def version(self) -> str | None:
        found = re.search(r"\.so\.([0-9]+\.[0-9]+(\.[0-9]+)?)$", self.path)
        return found[1] if found else None


def installations(host: HostRoot, driver_root: str | None) -> list[tuple[str, str]]:
    """The (root, prefix) pairs to search. A driver container is a root; a cloud's installer uses a prefix."""
    if not driver_root:
        return [("/", "")]
    # A prefix may have an empty /dev for its installer's chroot, where a library would find no device.
    whole = all(host.exists(f"{driver_root}/{name}") for name in ("dev", "usr"))
    return [(driver_root, "") if whole else ("/", driver_root), ("/", "")]


def find_library(
    host: HostRoot, driver_root: str | None, name: str, more: Sequence[str] = ()
) -> Library | None:
    for root, prefix in installations(host, driver_root):
        inside = host.nested(root)
        for directory in (*LIBRARY_DIRECTORIES, *more):
            if inside.exists(path := f"{prefix}{directory}/{name}"):
                return Library(root, inside.at(path).path)
    return None
