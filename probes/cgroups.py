"""Pods and containers, by their cgroups. The kubelet removes a pod's when the pod has ended."""

from __future__ import annotations

import re

from msgspec import Struct

from probes.root import HostRoot

_TOP = "/sys/fs/cgroup"
# pod<uid> under the cgroupfs driver; kubepods-<class>-pod<uid>.slice, with _ for -, under systemd's.
_POD = re.compile(r"(?:.*-)?pod([-_0-9a-f]{32,36})(?:\.slice)?")
_ABOVE_PODS = re.compile(r".*kube.*|burstable|besteffort")
_DEPTH = 5


class Usage(Struct, frozen=True):
    cpu_seconds: float | None
    working_set: int | None  # bytes in use, less the file cache that can be dropped


def _unified(host: HostRoot) -> bool:
    return host.exists(f"{_TOP}/cgroup.controllers")


def _hierarchy(host: HostRoot) -> HostRoot:
    return host.at(_TOP if _unified(host) else f"{_TOP}/memory")


def root_process_lists(host: HostRoot) -> list[str]:
    """The root cgroup's `cgroup.procs`. Under cgroup v1 each hierarchy has one."""
    return host.glob(f"{_TOP}/cgroup.procs" if _unified(host) else f"{_TOP}/*/cgroup.procs")


def pod_cgroups(host: HostRoot) -> dict[str, str] | None:
    """Pod UID -> its cgroup, below the hierarchy's root. None if the kubelet's cgroups are not there."""
    root = _hierarchy(host)
    pods, found, level = {}, False, ["."]
    for _ in range(_DEPTH):
        children = [(f"{parent}/{name}", name) for parent in level for name in root.names(parent) or ()]
        level = []
        for path, name in children:
            if pod := _POD.fullmatch(name):
                pods[pod[1].replace("_", "-")] = path.removeprefix("./")
            elif _ABOVE_PODS.fullmatch(name):
                found |= "kubepods" in name
                level.append(path)
    return pods if found else None


def pod_of_cgroup(text: str) -> str | None:
    """The pod's UID, from a process's `cgroup` file."""
    found = filter(None, map(_POD.fullmatch, re.split("[/:\n]", text)))
    return next((pod[1].replace("_", "-") for pod in found), None)


def container_usage(host: HostRoot, pod_cgroup: str, container_id: str) -> Usage | None:
    """CPU and memory use, from the cgroup that has the container's id in its name.

    Runtimes decorate the id in many ways. CRI-O's monitor, conmon, has it in its name too and is skipped.
    """
    names = _hierarchy(host).names(pod_cgroup) or ()
    name = next((name for name in names if container_id in name and "conmon" not in name), None)
    if name is None:
        return None
    memory = _hierarchy(host).at(f"{pod_cgroup}/{name}")
    statistics = memory.fields("memory.stat", " ")
    if _unified(host):
        ticks, per_second = memory.fields("cpu.stat", " ").get("usage_usec"), 1e6
        used, inactive = memory.integer("memory.current"), statistics.get("inactive_file", "")
    else:
        ticks, per_second = host.text(f"{_TOP}/cpuacct/{pod_cgroup}/{name}/cpuacct.usage"), 1e9
        ticks = ticks or host.text(f"{_TOP}/cpu,cpuacct/{pod_cgroup}/{name}/cpuacct.usage")
        used, inactive = memory.integer("memory.usage_in_bytes"), statistics.get("total_inactive_file", "")
    return Usage(
        cpu_seconds=int(ticks) / per_second if ticks and ticks.isdecimal() else None,
        working_set=max(used - int(inactive), 0) if used is not None and inactive.isdecimal() else None,
    )
