"""A vendor's own program for CDI hooks, and which release of it is installed."""

from __future__ import annotations

import re
from functools import partial
from typing import BinaryIO

from msgspec import Struct

from probes.profile import CdiHooks
from probes.root import MAX_FILE_BYTES, HostRoot, read_up_to


class HookProgram(Struct, frozen=True):
    path: str
    version: str | None


def read_hook_program(host: HostRoot, path: str, hooks: CdiHooks) -> HookProgram:
    """Finds the version in the program's bytes, since a scan runs no program."""
    marker = hooks.version_marker.encode()
    found = host.excerpt(path, partial(_marked_version, marker)) or b""
    return HookProgram(path, found.removeprefix(marker).decode() or None)


def _marked_version(marker: bytes, file: BinaryIO) -> bytes:
    found = re.search(re.escape(marker) + rb"v?[0-9][-\w.~]{0,40}", read_up_to(file, MAX_FILE_BYTES))
    return found[0] if found else b""
