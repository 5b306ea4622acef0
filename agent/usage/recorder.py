"""Builds the lines of a usage log. CPU and memory are defined as in `kubectl top`."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime, timezone

from msgspec import Struct

from agent.reporting.documents import Json
from agent.state import NodeState, Owner, Sample
from probes.cgroups import container_usage, pod_cgroups
from probes.root import HostRoot

FORMAT_VERSION = 1
MIRROR_ANNOTATION = "kubernetes.io/config.mirror"
_DEVICE_READINGS = {"utilization": "utilization", "memoryUsedBytes": "memory_used", "powerWatts": "power"}
_INSTANCE_READINGS = {"utilization": "compute_activity", "memoryUsedBytes": "memory_used"}


class Readings(Struct, frozen=True):
    """Node-wide readings, shared by all lines so that a line's cost does not grow with the pod count."""

    cgroups: Mapping[str, str]  # by the pod's UID
    devices: Mapping[Owner, list[Json]]

    @classmethod
    def take(cls, host: HostRoot, state: NodeState | None, samples: Mapping[str, Sample]) -> Readings:
        devices = defaultdict(list)
        for vendor in state.vendors if state else ():
            for each in vendor.devices:
                address, sample = str(each.device.address), samples.get(vendor.name)
                readings = sample.devices.get(address) if sample else None
                entry = {"address": address, "vendor": vendor.name, "shared": len(each.owners) > 1}
                entry |= _picked(_DEVICE_READINGS, readings.values if readings else {})
                parts = defaultdict(list)
                for instance in readings.instances if readings else ():
                    users = each.owners_of(instance)
                    part = {"id": instance.number, "shape": instance.shape, "shared": len(users) > 1}
                    for owner in users:
                        parts[owner].append(part | _picked(_INSTANCE_READINGS, instance.values))
                for owner in each.owners:
                    devices[owner].append(entry | {"partitions": parts[owner]} if owner in parts else entry)
        return cls(pod_cgroups(host) or {}, devices)


def _picked(names: Mapping[str, str], values: Mapping[str, float]) -> Json:
    return {key: values[name] for key, name in names.items() if name in values}


class Recorder:
    """Builds one pod's log lines. CPU use needs two samples, so a container's first line has none."""

    def __init__(self, host: HostRoot) -> None:
        self._host = host
        self._last: dict[str, tuple[float, float]] = {}  # container id -> (monotonic time, CPU seconds)

    def record(self, pod: Json, phase: str, state: NodeState | None, samples: Mapping[str, Sample]) -> Json:
        return self.line(pod, phase, Readings.take(self._host, state, samples))

    def line(self, pod: Json, phase: str, readings: Readings) -> Json:
        metadata, status = pod["metadata"], pod.get("status", {})
        # A static pod's cgroup is named after its manifest's hash, not after its mirror pod's UID.
        uid = metadata.get("annotations", {}).get(MIRROR_ANNOTATION, metadata["uid"])
        cgroup = readings.cgroups.get(uid)
        before, self._last, containers = self._last, {}, []
        for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
            entry: Json = {"name": container["name"], "state": next(iter(container.get("state", {})), None)}
            identity = container.get("containerID", "").rpartition("/")[2]
            usage = container_usage(self._host, cgroup, identity) if cgroup and identity else None
            if usage and usage.cpu_seconds is not None:
                self._last[identity] = now, total = time.monotonic(), usage.cpu_seconds
                if identity in before and total >= before[identity][1]:
                    entry["cpuCores"] = round((total - before[identity][1]) / (now - before[identity][0]), 4)
            if usage and usage.working_set is not None:
                entry["memoryBytes"] = usage.working_set
            owner = metadata["namespace"], metadata["name"], container["name"]
            running = entry["state"] == "running" and phase != "Deleted"
            containers.append(entry | {"devices": readings.devices.get(owner, []) if running else []})
        return {
            "formatVersion": FORMAT_VERSION,
            "time": datetime.now(timezone.utc).isoformat(timespec="milliseconds"),
            "namespace": metadata["namespace"],
            "pod": metadata["name"],
            "uid": metadata["uid"],
            "phase": phase,
            "containers": containers,
        }
