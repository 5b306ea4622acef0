"""Processes of the host: whose they are, and which of them keep a device open."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress

from msgspec import Struct

from probes.cgroups import pod_of_cgroup
from probes.nodes import DeviceNode
from probes.root import HostRoot

NAME_LENGTH = 15  # of a process, as the kernel keeps it
_MAPPED_DEVICE = re.compile(rb" (/dev/\S+)")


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
    """One process's name and owner. Avoids psutil, as the idle daemon calls this to name device plugins."""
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
    """The processes that hold any of the nodes. Matches by device number, as containers have other nodes."""
    users = {process.pid: process for some in find_users_by_node(host, nodes).values() for process in some}
    return [users[pid] for pid in sorted(users)]


def find_users_by_node(host: HostRoot, nodes: Collection[DeviceNode]) -> dict[str, list[Process]]:
    numbers = {os.makedev(*node.number): node.path for node in nodes if node.number}
    paths = {node.path.encode(): node.path for node in nodes}
    users: dict[str, list[Process]] = {}
    for pid, entry in _scan(host) if numbers and host.live else ():
        used = {*map(numbers.get, _open_devices(entry)), *map(paths.get, _mapped_devices(entry))}
        if any(used) and (process := read_process(host, pid)):
            for path in filter(None, used):
                users.setdefault(path, []).append(process)
    return users


def _scan(host: HostRoot) -> Iterator[tuple[int, HostRoot]]:
    """Every process, with each directory of /proc that may show its descriptors and mappings."""
    import psutil  # imported late: only commands and reloads need it, and the idle daemon saves the memory

    processes = host.at("/proc")
    psutil.PROCFS_PATH = str(processes.locate("."))  # a global, but a process has only one live host
    try:
        pids = psutil.pids()
    except (OSError, IndexError):  # the second is psutil's answer to an empty /proc
        return
    for pid in pids:
        try:
            process = psutil.Process(pid)
            # Once the main thread has ended, only the other threads show what the process still holds.
            threads = process.threads() if process.status() == psutil.STATUS_ZOMBIE else []
        except (psutil.Error, OSError):
            continue  # it has ended, or hidepid hides it
        for directory in [f"{pid}/task/{thread.id}" for thread in threads] or [str(pid)]:
            yield pid, processes.at(directory)


def _open_devices(entry: HostRoot) -> Iterator[int]:
    """Yields the numbers of the character devices that a process has open.

    psutil's open_files leaves out devices, and its stat of every file hangs on a dead network mount.
    """
    with suppress(OSError), os.scandir(entry.locate("fd")) as descriptors:
        for descriptor in descriptors:
            with suppress(OSError):
                if os.readlink(descriptor).startswith("/dev/"):  # readlink does not touch the file
                    found = os.stat(descriptor)
                    if stat.S_ISCHR(found.st_mode):
                        yield found.st_rdev


def _mapped_devices(entry: HostRoot) -> list[bytes]:
    """The device paths that a process has mapped, since a mapping outlives its descriptor.

    psutil's memory_maps stats deleted files, so it can hang.
    """
    return _MAPPED_DEVICE.findall(entry.read("maps") or b"")
