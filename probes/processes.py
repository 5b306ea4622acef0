"""Processes of the host: whose they are, and which of them keep a device open."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Collection
from contextlib import suppress

from msgspec import Struct

from probes.cgroups import pod_of_cgroup
from probes.nodes import DeviceNode
from probes.root import HostRoot


class Process(Struct, frozen=True):
    pid: int
    name: str
    parent: int | None = None
    unit: str | None = None
    pod_uid: str | None = None
    pod: str | None = None  # namespace/name

    def __str__(self) -> str:
        owner = f" of the pod {self.pod}" if self.pod else f" of {self.unit}" if self.unit else ""
        return f"{self.name} (process {self.pid}{owner})"


def read_process(host: HostRoot, pid: int) -> Process | None:
    entry = host.at(f"/proc/{pid}")
    status, cgroups = entry.fields("status", ":"), entry.text("cgroup") or ""
    if "Name" not in status:
        return None
    uid, unit = pod_of_cgroup(cgroups), re.search(r"(?m)/([^/\n]+\.service)$", cgroups)
    # The kubelet names each pod's log directory <namespace>_<name>_<uid>.
    logs = host.names("/var/log/pods", f"*_*_{uid}") if uid else None
    return Process(
        pid=pid,
        name=status["Name"],
        parent=int(status["PPid"]) if status.get("PPid", "").isdecimal() else None,
        unit=unit[1] if unit else None,
        pod_uid=uid,
        pod="/".join(logs[0].split("_")[:2]) if logs else None,
    )


def find_users(host: HostRoot, nodes: Collection[DeviceNode]) -> list[Process]:
    """By device number, since a container has nodes of its own. psutil lists only regular files."""
    numbers = {os.makedev(*node.number) for node in nodes if node.number}
    processes = host.at("/proc")
    pids = processes.names(".", "[0-9]*") if numbers and host.live else None
    paths = {node.path.encode() for node in nodes}
    users = (int(pid) for pid in pids or () if _uses(str(processes.locate(pid)), numbers, paths))
    return [process for pid in sorted(users) if (process := read_process(host, pid))]


def _uses(directory: str, numbers: set[int], paths: set[bytes]) -> bool:
    with suppress(OSError):
        for descriptor in os.scandir(f"{directory}/fd"):
            with suppress(OSError):
                # The name first: stat would hang on a file of a dead network mount.
                if os.readlink(descriptor).startswith("/dev/"):
                    found = descriptor.stat()
                    if stat.S_ISCHR(found.st_mode) and found.st_rdev in numbers:
                        return True
        with open(f"{directory}/maps", "rb") as maps:  # a mapping outlives its descriptor
            return any(b" /dev/" in line and line.split()[5] in paths for line in maps)
    return False
