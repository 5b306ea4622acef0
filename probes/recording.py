"""A record of all that was read through a host root, which is enough to answer the same reads again."""

from __future__ import annotations

import os
import stat

from msgspec import Struct

NOT_A_DEVICE = "not a device"


class Link(Struct, frozen=True):
    target: str  # relative, so that it means the same wherever the record is unpacked


Entry = bytes | Link | None  # a file's content, a symlink, or a directory


class Recording(Struct, eq=False):
    top: str
    entries: dict[str, Entry] = {}  # by path below `top`

    def saw(self, root: str, local: str) -> None:
        """Records the entry at `local`, without content. `root` is where absolute symlinks start."""
        name = os.path.relpath(local, self.top)
        if name in self.entries or name == ".":
            return
        try:
            found = os.lstat(local)
            target = os.readlink(local) if stat.S_ISLNK(found.st_mode) else None
        except OSError:
            return
        if target is not None:
            here = os.path.join("/", os.path.relpath(os.path.dirname(local), root))
            self.entries[name] = Link(os.path.relpath(os.path.normpath(os.path.join(here, target)), here))
        elif stat.S_ISDIR(found.st_mode):
            self.entries[name] = None
        elif stat.S_ISCHR(found.st_mode):
            self.entries[name] = f"{os.major(found.st_rdev)}:{os.minor(found.st_rdev)}\n".encode()
        else:
            self.entries[name] = NOT_A_DEVICE.encode() if name.startswith("dev/") else b""

    def read(self, local: str, data: bytes | None) -> None:
        # An unreadable file is recorded as a directory, which exists but which even root cannot read.
        if data is not None or os.path.lexists(local):
            self.entries[os.path.relpath(local, self.top)] = data
