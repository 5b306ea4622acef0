"""Tells when an entry of a directory comes or goes, even if the directory itself has yet to be made."""

from __future__ import annotations

import asyncio
import ctypes
import errno
import os
from collections.abc import Callable
from pathlib import Path

# From <sys/inotify.h>: IN_MOVED_TO, IN_CREATE, IN_DELETE, IN_DELETE_SELF, IN_MOVE_SELF and IN_ONLYDIR.
_MASK = 0x80 | 0x100 | 0x200 | 0x400 | 0x800 | 0x1000000

_libc = ctypes.CDLL(None, use_errno=True)


class DirectoryWatch:
    """Uses one inotify watch: on the directory, or on its nearest ancestor that exists."""

    def __init__(self, directory: Path, on_event: Callable[[], None]) -> None:
        self._directory = directory.absolute()
        self._on_event = on_event
        self._descriptor = self._watch = -1

    def renew(self) -> bool:
        """Sets up the watch; call it before each check of the directory. False if inotify limits are hit."""
        if self._descriptor < 0:
            self._descriptor = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            if self._descriptor < 0:
                return False
            asyncio.get_running_loop().add_reader(self._descriptor, self._drain)
        earlier, self._watch = self._watch, self._add()
        if earlier not in (-1, self._watch):
            _libc.inotify_rm_watch(self._descriptor, earlier)
        if self._watch not in (-1, earlier):
            self._on_event()  # a deeper directory may have been created just before the watch was added
        return self._watch >= 0

    def close(self) -> None:
        if self._descriptor >= 0:
            asyncio.get_running_loop().remove_reader(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = self._watch = -1

    def _add(self) -> int:
        for path in (self._directory, *self._directory.parents):
            watch: int = _libc.inotify_add_watch(self._descriptor, bytes(path), _MASK)
            if watch >= 0 or ctypes.get_errno() not in (errno.ENOENT, errno.ENOTDIR):
                break
        return watch

    def _drain(self) -> None:
        os.read(self._descriptor, 1 << 16)
        self._on_event()
