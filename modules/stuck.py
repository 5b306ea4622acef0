"""Moves a process that is stuck in a driver out of the agent's container.

A container runtime waits until the container's cgroup is empty. So one process that cannot be killed would
keep the agent from being restarted or replaced, and every card of the node from being offered.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from probes import kernel_files
from probes.cgroups import root_process_lists
from probes.root import HostRoot

log = logging.getLogger(__name__)

_host: HostRoot | None = None


def allow_moves(host: HostRoot) -> None:
    """Enables `move_out` for this whole process, if it runs in a container. A systemd service needs none."""
    global _host
    _host = host if host.live and host.directory != "/" else None
    kernel_files.on_stuck = move_out


def move_out(group: int) -> None:
    """Puts what is left of a child's process group into the host's root cgroup."""
    if _host is None:
        return
    for pid in _still_inside(group):
        try:
            for path in root_process_lists(_host):
                with _host.locate(path).open("r+b", buffering=0) as processes:
                    processes.write(str(pid).encode())
                log.debug("moved the stuck process %d to %s", pid, path)
        except ProcessLookupError:
            continue
        except OSError as error:
            log.warning("process %d is stuck, and keeps this container from ending: %s", pid, error)


def _still_inside(group: int) -> Iterator[int]:
    with suppress(OSError):
        os.killpg(group, 0)  # usually the whole group has ended
        ours = Path("/proc/self/cgroup").read_bytes()
        for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
            with suppress(OSError):
                if os.getpgid(pid) == group and Path(f"/proc/{pid}/cgroup").read_bytes() == ours:
                    yield pid
