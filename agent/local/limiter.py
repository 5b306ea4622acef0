"""The host's side of HAMi's limiter: its files, and the directories in which it tracks usage."""

from __future__ import annotations

import errno
import os
import re
import shutil
import time
from pathlib import Path

from agent.allocation import hami
from agent.allocation.offer import Mount
from agent.configuration.schema import HamiConfig
from probes.cgroups import pod_cgroups
from probes.root import HostRoot

_LOCKS = "/tmp/vgpulock"  # the library has this name built in
_ADMISSION_SECONDS = 3600.0


def equip_container(host: HostRoot, config: HamiConfig, container: str) -> list[Mount]:
    """Creates the limiter's directories for a container, and returns its mounts. Raises OSError.

    `container` is `<pod uid>_<name>`, by which HAMi's monitor finds its usage.
    """
    library, preload = hami.limiter_files(config.directory)
    for path in (library, preload):
        # ld.so only warns about a preload that it cannot use, so the container would run without limits.
        if not host.read(path, 1):
            raise OSError(errno.ENOENT, "missing or empty", path)
    if not re.fullmatch(r"[-0-9a-f]{1,36}_[-a-z0-9]{1,63}", container):
        raise OSError(errno.EINVAL, "not a pod's UID and a container's name", container)
    directory = os.path.dirname(library)
    counts = f"{directory}/containers/{container}"
    if host.live:
        _prune(host, host.locate(f"{directory}/containers"), container)
        for path in (counts, _LOCKS):
            _open_to_all(host.locate(path, follow=False))
    return [
        Mount(counts, directory, writable=True),
        Mount(_LOCKS, _LOCKS, writable=True),
        Mount(library, library),
        Mount(preload, hami.PRELOAD),
    ]


def _prune(host: HostRoot, containers: Path, fresh: str) -> None:
    containers.mkdir(mode=0o700, exist_ok=True)
    running = pod_cgroups(host)
    for path in containers.iterdir():
        uid = path.name.partition("_")[0]
        # A pod gets its cgroup only after all its containers have been allocated.
        ended = running is not None and uid not in running
        if path.name == fresh or (ended and time.time() - path.lstat().st_mtime > _ADMISSION_SECONDS):
            shutil.rmtree(path, ignore_errors=True)


def _open_to_all(path: Path) -> None:
    """Makes a directory that any container user can write. Follows no symlink, as anyone can write /tmp."""
    path.mkdir(exist_ok=True)
    descriptor = os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        os.fchmod(descriptor, 0o777)
    finally:
        os.close(descriptor)
