"""Scans the kubelet: its sockets, checkpoint and pod-resources API, and the other plugins."""

from __future__ import annotations

import asyncio
import socket
import struct
import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import grpc
import msgspec
from google.protobuf.message import DecodeError
from msgspec import Struct
from msgspec.structs import replace

from agent.allocation.offer import DRA_DRIVER, OWN_PREFIX
from agent.concurrency.threads import in_thread
from agent.configuration.settings import KubeletPaths
from agent.kubelet.cri import ask_runtime
from agent.kubelet.deadline import in_time
from agent.kubelet.presence import KUBELET_SOCKET
from agent.kubelet.wire import call, device_plugin, pod_resources
from agent.state import Holding, KubeletFacts
from probes.cgroups import pod_cgroups
from probes.processes import read_process
from probes.root import HostRoot
from probes.text import safe_name

_DEADLINE = 3.0
_BRIEF_DEADLINE = 0.1

_Ids = dict[str, frozenset[str]]  # by resource


class _Entry(Struct, rename="pascal"):
    pod_uid: str = msgspec.field(name="PodUID")
    resource_name: str
    # By NUMA node, or in old kubelets one list.
    device_ids: dict[str, list[str] | None] | list[str] | None = msgspec.field(name="DeviceIDs", default=None)
    alloc_resp: bytes | None = None

    def holding(self) -> Holding:
        groups = self.device_ids.values() if isinstance(self.device_ids, dict) else [self.device_ids]
        try:
            specs = device_plugin.Allocation.FromString(self.alloc_resp or b"").devices
        except DecodeError:
            specs = []
        ids = tuple(sorted({name for group in groups for name in group or ()}))
        return Holding(self.resource_name, ids, tuple(spec.container_path for spec in specs))


class _Data(Struct, rename="pascal"):
    pod_device_entries: list[_Entry] | None = None
    registered_devices: dict[str, list[str] | None] | None = None


class _Checkpoint(Struct, rename="pascal"):
    data: _Data


class _Files(Struct, frozen=True):
    present: bool
    own_sockets: tuple[str, ...]
    other_sockets: dict[str, int]  # path -> the listener's pid
    checkpoint: _Data | None  # None: there is none, or it cannot be understood
    running_pods: frozenset[str] | None = None
    listeners: dict[str, str] = {}

    @property
    def entries(self) -> list[_Entry]:
        return (self.checkpoint and self.checkpoint.pod_device_entries) or []


def _lister(paths: KubeletPaths) -> Path:
    return paths.root / "pod-resources" / KUBELET_SOCKET


def locate(paths: KubeletPaths, host: HostRoot) -> KubeletPaths:
    """Finds the kubelet's root. Reads the process list only if a kubelet runs and is not where expected."""

    def search() -> KubeletPaths:
        runs = listener(paths.device_plugins / KUBELET_SOCKET) is not None
        return paths.following(host) if runs and listener(_lister(paths)) is None else paths

    return in_time(("kubelet's root", paths.device_plugins), search) or paths


async def scan_kubelet(
    paths: KubeletPaths, host: HostRoot, runtime_socket: str | None = None
) -> KubeletFacts:
    seen = await ask_kubelet(paths, host)
    return replace(seen, runtime=await ask_runtime(host, runtime_socket)) if seen.present else seen


async def ask_kubelet(paths: KubeletPaths, host: HostRoot) -> KubeletFacts:
    """Scans all but the runtime. If the directories hang, `errors` says so under the kubelet's socket."""
    began = time.monotonic()
    files = await in_thread(lambda: _read_files(paths, host))
    allocatable = pods = None
    if files and files.present:
        allocatable, pods = await asyncio.gather(_allocatable(paths, _DEADLINE), _pods(paths, _DEADLINE))
    seen = _facts(paths, began, files, allocatable, pods)
    return replace(seen, missing_socket=None if pods else str(_lister(paths)))


async def ask_new_kubelet(
    paths: KubeletPaths, host: HostRoot, held: Collection[Holding]
) -> tuple[KubeletFacts, frozenset[str]]:
    """A quick scan for a new kubelet's first device list. Also returns the resources allocated to pods.

    A kubelet starts with the allocations of its checkpoint and with no healthy device, so pod-resources,
    which may not be up yet, is asked only where the files leave doubt. Nor are the cgroups read if the
    checkpoint has no more than `held`, which the offers allow for already.
    """
    began = time.monotonic()
    files = await in_thread(lambda: _read_files(paths, host, held))
    if files is None:
        return _facts(paths, began, None, None, None), frozenset()
    pods = await _pods(paths, _BRIEF_DEADLINE) if files.checkpoint is None else None
    if any(Path(each).parent == paths.device_plugins for each in files.other_sockets):
        # The kubelet has just emptied that directory, so this plugin was quicker and may have registered.
        allocatable = await _allocatable(paths, _DEADLINE)
    else:
        allocatable = (await _allocatable(paths, _BRIEF_DEADLINE) if files.other_sockets else None) or {}
    allocated = frozenset(entry.resource_name for entry in files.entries)
    return _facts(paths, began, files, allocatable, pods), allocated


def _facts(
    paths: KubeletPaths, began: float, files: _Files | None, allocatable: _Ids | None, pods: Any
) -> KubeletFacts:
    socket = str(paths.device_plugins / KUBELET_SOCKET)
    if files is None:
        return KubeletFacts(socket, began, errors={socket: f"reading {paths.device_plugins} does not return"})
    listed = pods and _by_resource(
        row for pod in pods.pods for each in pod.containers for row in each.devices
    )
    registered = (files.checkpoint and files.checkpoint.registered_devices) or {}
    return KubeletFacts(
        socket=socket,
        looked_at=began,
        present=files.present,
        own_sockets=files.own_sockets,
        other_sockets=tuple(files.other_sockets),
        allocatable=allocatable,
        checkpointed={name: frozenset(ids or ()) for name, ids in registered.items()},
        holdings=_holdings(files, listed),
        containers=tuple(
            Holding(resource, tuple(sorted(ids)), owner=(pod.namespace, pod.name, container.name))
            for pod in sorted(pods.pods if pods else (), key=lambda pod: (pod.namespace, pod.name))
            for container in pod.containers
            for resource, ids in sorted((_by_resource(container.devices) | _claimed(container)).items())
        ),
        listeners=files.listeners,
    )


def _claimed(container: Any) -> _Ids:
    """The container's devices from our DRA driver, keyed by the driver's name in place of a resource."""
    names = [each.name for claim in container.claims for each in claim.devices if each.driver == DRA_DRIVER]
    return {DRA_DRIVER: frozenset(names)} if names else {}


async def _allocatable(paths: KubeletPaths, deadline: float) -> _Ids | None:
    reply = await _ask(paths, "GetAllocatableResources", pod_resources.Allocatable, deadline)
    return _by_resource(reply.devices) if reply else None


async def _pods(paths: KubeletPaths, deadline: float) -> Any:
    return await _ask(paths, "List", pod_resources.PodList, deadline)


async def _ask(paths: KubeletPaths, method: str, reply: Any, deadline: float) -> Any:
    route = f"/v1.PodResourcesLister/{method}"
    try:
        return await call(_lister(paths), route, pod_resources.Empty(), reply, deadline)
    except grpc.RpcError:
        return None


def _by_resource(rows: Iterable[Any]) -> _Ids:
    merged: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        merged[row.resource].update(row.ids)
    return {resource: frozenset(ids) for resource, ids in merged.items()}


def _holdings(files: _Files, listed: _Ids | None) -> tuple[Holding, ...]:
    """Merges the checkpoint, which keeps ended pods, with the pod list, which misses init containers.

    Only the checkpoint knows the device nodes.
    """
    holdings = []
    for entry in files.entries:
        holding = entry.holding()
        no_witness = listed is None and files.running_pods is None
        is_listed = not (listed or {}).get(holding.resource, frozenset()).isdisjoint(holding.ids)
        if no_witness or is_listed or entry.pod_uid in (files.running_pods or ()):
            holdings.append(holding)
    for resource, ids in sorted((listed or {}).items()):
        known = {name for holding in holdings if holding.resource == resource for name in holding.ids}
        holdings += [Holding(resource, (name,)) for name in sorted(ids - known)]
    return tuple(holdings)


def _read_files(paths: KubeletPaths, host: HostRoot, held: Collection[Holding] = ()) -> _Files | None:
    """Reads the sockets, checkpoint and pod cgroups. None if the kubelet's directories hang.

    Where the cgroups are not read, `running_pods` is None and rules out no pod in the checkpoint.
    """
    files = in_time(paths.device_plugins, lambda: _read_directories(paths))
    if files is None:
        return None
    others = files.other_sockets.items()

    def describe() -> dict[str, str]:
        return {path: str(process) for path, pid in others if (process := read_process(host, pid))}

    listeners = in_time(("plugins' processes", host.directory), describe) if others else None
    in_doubt = any(entry.holding() not in held for entry in files.entries)
    cgroups = in_time(("cgroups", host.directory), lambda: pod_cgroups(host)) if in_doubt else None
    running = None if cgroups is None else frozenset(cgroups)
    return replace(files, running_pods=running, listeners=listeners or {})


def _read_directories(paths: KubeletPaths) -> _Files:
    present = listener(paths.device_plugins / KUBELET_SOCKET) is not None
    directories = paths.device_plugins, paths.root / "plugins_registry"
    live = {
        path.with_name(safe_name(path.name)): pid
        for each in directories
        for path in _entries(each)
        if path.name != KUBELET_SOCKET and (pid := listener(path)) is not None
    }
    own = tuple(path.stem.removeprefix(OWN_PREFIX) for path in live if path.name.startswith(OWN_PREFIX))
    others = {str(path): pid for path, pid in live.items() if not path.name.startswith(OWN_PREFIX)}
    try:
        data = (paths.device_plugins / "kubelet_internal_checkpoint").read_bytes()
        checkpoint = msgspec.json.decode(data, type=_Checkpoint).data
    except (OSError, msgspec.DecodeError, RecursionError):
        checkpoint = None
    return _Files(present, own, others, checkpoint)


def _entries(directory: Path) -> list[Path]:
    try:
        return sorted(directory.iterdir())
    except OSError:
        return []


def listener(path: Path) -> int | None:
    """The listener's pid, 0 if unknown, or None if there is none: a killed plugin leaves its socket."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except BlockingIOError:  # its backlog is full
            return 0
        except OSError:
            return None
        return int(struct.unpack("3i", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])
