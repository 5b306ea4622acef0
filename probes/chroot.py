"""chroot for a worker that loads a library of the host or a driver container. No imports work afterwards."""

from __future__ import annotations

import ctypes
import os
from contextlib import suppress

# Loaded before the chroot, because the host's copies may belong to a different glibc than ours.
_GLIBC_PARTS = ("libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1")


def change_root(root: str) -> None:
    if root == "/":
        return
    for name in _GLIBC_PARTS:
        with suppress(OSError):
            ctypes.CDLL(name, ctypes.RTLD_GLOBAL)
    os.chroot(root)
    os.chdir("/")
