"""Follows PodUsageMonitors, and records the pods among them that are on this node."""

from __future__ import annotations

import asyncio
import json
import logging
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from msgspec import Struct

from agent.cluster.api import MERGE, Api, ApiError, Json
from agent.cluster.watch import Watch
from agent.concurrency import backoff, in_thread, wait_for_event
from agent.config import MonitorsConfig
from agent.state import NodeState, Sample
from agent.usage.logs import LogError, UsageLogs, log_name
from agent.usage.recorder import MIRROR_ANNOTATION, Recorder
from modules.verdict import Verdict, failed, ready, skipped, waiting
from probes.root import HostRoot

log = logging.getLogger(__name__)

_GROUP = "/apis/accelnode.io/v1alpha1"
_WITHOUT_CRD = 60.0
_LINGER = 300.0
_SPACING = 0.1  # between passes, however fast monitors change
_STATUS_KEYS = ("phase", "reason", "message", "node", "logPath", "podUID")
_ENDINGS = {
    "Succeeded": ("Completed", "PodSucceeded"),
    "Failed": ("Failed", "PodFailed"),
    "Deleted": ("Completed", "PodDeleted"),
}

Key = tuple[str, str]  # namespace, name
Latest = Callable[[], tuple[NodeState | None, Mapping[str, Sample]]]


def _trim(item: Json) -> Json:
    """Tenants decide how large these objects are, and every agent would hold every monitor."""

    def some(part: Json, *keys: str) -> Json:
        return {key: part[key] for key in keys if key in part}

    metadata = some(item["metadata"], "namespace", "name", "uid", "deletionTimestamp")
    metadata["annotations"] = some(item["metadata"].get("annotations", {}), MIRROR_ANNOTATION)
    status = some(item.get("status", {}), *_STATUS_KEYS)
    for kind in ("initContainerStatuses", "containerStatuses"):
        status[kind] = [
            some(each, "name", "containerID", "state") for each in item.get("status", {}).get(kind, ())
        ]
    return {"metadata": metadata, "spec": some(item.get("spec", {}), "speed", "logdir"), "status": status}


def _key(item: Json) -> Key:
    return item["metadata"]["namespace"], item["metadata"]["name"]


def _phase(pod: Json) -> str:
    phase: str = pod["status"].get("phase", "Pending")
    # The kubelet ends a pod that is being deleted as Failed, if a container had to be killed.
    return "Deleted" if phase in _ENDINGS and "deletionTimestamp" in pod["metadata"] else phase


class _Objects(Struct):
    wake: asyncio.Event
    items: dict[Key, Json] | None = None  # None until they have been listed

    def listed(self, items: list[Json]) -> None:
        self.items = {_key(item): item for item in items}
        self.wake.set()

    def changed(self, kind: str, item: Json) -> None:
        if self.items is not None and kind == "DELETED":
            self.items.pop(_key(item), None)
        elif self.items is not None:
            self.items[_key(item)] = item
        self.wake.set()


class _Job(Struct):
    recorder: Recorder
    monitor: Json
    pod: Json
    phase: str | None = None  # as last recorded
    recorded_at: float = float("-inf")
    status: Json = {}
    sent: Json | None = None


class MonitorService:
    def __init__(
        self, api: Api, node: str, host: HostRoot, base: Path, config: MonitorsConfig, latest: Latest
    ) -> None:
        self.verdict: Verdict = waiting("connecting", "connecting to the API server")
        self._api = api
        self._node = node
        self._host = host
        self._config = config
        self._logs = UsageLogs(base, config)
        self._latest = latest
        self._wake = asyncio.Event()
        self._monitors, self._pods = _Objects(self._wake), _Objects(self._wake)
        self._jobs: dict[str, _Job] = {}  # by the monitor's uid
        self._failures = 0
        self._unsent = asyncio.Event()

    async def watch(self) -> None:
        await self._watch(f"{_GROUP}/podusagemonitors", {}, self._monitors, quiet=True)

    async def _watch(
        self, path: str, query: Mapping[str, str], objects: _Objects, *, quiet: bool = False
    ) -> None:
        def listed(items: list[Json]) -> None:
            self.verdict, self._failures = ready("written", "watching PodUsageMonitors"), 0
            objects.listed(items)

        await Watch(self._api, path, query, listed, objects.changed, self._trouble, _trim, quiet).run()

    def _trouble(self, error: ApiError) -> float:
        self._failures += 1
        if error.status == 404 or (error.status == 403 and self._monitors.items is None):
            self._monitors.items = None
            self._wake.set()
            self.verdict = skipped("no-monitors", f"PodUsageMonitors cannot be listed: {error}")
            return backoff(self._failures, _WITHOUT_CRD)
        self.verdict = failed("api-error", f"watching pods and their monitors: {error}", "")
        return backoff(self._failures, 30.0)

    def _open_monitors(self) -> list[Json]:
        statuses = ((each, each.get("status", {})) for each in (self._monitors.items or {}).values())
        return [
            m
            for m, s in statuses
            if s.get("phase") not in ("Completed", "Failed") and s.get("node", self._node) == self._node
        ]

    async def record(self) -> None:
        """Pods are watched while some monitor may be ours, and a while longer in case another follows."""
        selector = {"fieldSelector": f"spec.nodeName={self._node}"}
        while True:
            while not self._open_monitors():
                await wait_for_event(self._wake, None)
            watching, until = asyncio.create_task(self._watch("/api/v1/pods", selector, self._pods)), 0.0
            try:
                while (monitors := self._open_monitors()) or time.monotonic() < until:
                    until = time.monotonic() + _LINGER if monitors else until
                    self._jobs = {
                        each["metadata"]["uid"]: job for each in monitors if (job := self._job(each))
                    }
                    due = min([until, *[await self._step(job) for job in self._jobs.values()]])
                    await asyncio.sleep(_SPACING)
                    await wait_for_event(self._wake, max(due - time.monotonic(), 0.0))
                    if watching.done():
                        watching.result()
            finally:
                watching.cancel()
                self._pods.items, self._jobs = None, {}

    def _job(self, monitor: Json) -> _Job | None:
        if self._pods.items is None:
            return None
        pod, job = self._pods.items.get(_key(monitor)), self._jobs.get(monitor["metadata"]["uid"])
        uid = job.pod["metadata"]["uid"] if job else monitor["status"].get("podUID")
        if uid and (pod is None or pod["metadata"]["uid"] != uid):
            # It is gone, perhaps while no agent ran, and another may have its name.
            pod = {
                "metadata": monitor["metadata"] | {"uid": uid, "annotations": {}},
                "status": {"phase": "Deleted"},
            }
        if pod is None:
            return None
        job = job or _Job(Recorder(self._host), monitor, pod)
        job.monitor, job.pod = monitor, pod
        return job

    async def _step(self, job: _Job) -> float:
        """Returns when it is next due."""
        speed, phase = float(job.monitor["spec"].get("speed", 30)), _phase(job.pod)
        if job.status.get("phase") in ("Completed", "Failed"):
            return float("inf")
        if phase != job.phase or time.monotonic() >= job.recorded_at + speed:
            job.phase, job.recorded_at = phase, time.monotonic()
            job.status = await in_thread(partial(self._write_line, job, phase))
            self._unsent.set()
        return job.recorded_at + speed

    def _write_line(self, job: _Job, phase: str) -> Json:
        monitor, metadata = job.monitor, job.monitor["metadata"]
        status: Json = {"node": self._node, "podUID": job.pod["metadata"]["uid"], "message": None}
        status["phase"], status["reason"] = _ENDINGS.get(phase, ("Running", "Recording"))
        try:
            name = log_name(
                self._config.directory,
                metadata["namespace"],
                monitor["spec"].get("logdir", ""),
                metadata["name"],
            )
        except LogError as error:
            return status | {"phase": "Failed", "reason": error.reason, "message": str(error)}
        status["logPath"] = str(self._config.directory / name)
        try:
            self._logs.append(
                name, json.dumps(job.recorder.record(job.pod, phase, *self._latest())).encode() + b"\n"
            )
        except LogError as error:
            status |= {"message": str(error)} | ({} if phase in _ENDINGS else {"reason": error.reason})
        return status

    async def report(self) -> None:
        """On a task of its own, so that a silent API server leaves no gap in the logs."""
        failures = 0
        while True:
            await wait_for_event(self._unsent, None)
            sent = [await self._send_status(job, quiet=failures > 0) for job in list(self._jobs.values())]
            failures = 0 if all(sent) else failures + 1
            if failures:
                await asyncio.sleep(backoff(failures, 30.0))
                self._unsent.set()

    async def _send_status(self, job: _Job, *, quiet: bool) -> bool:
        status, (namespace, name) = job.status, _key(job.monitor)
        # What we last sent is newer than what the watch has brought.
        if all((job.sent or job.monitor["status"]).get(key) == value for key, value in status.items()):
            return True
        path = f"{_GROUP}/namespaces/{namespace}/podusagemonitors/{name}/status"
        body = {"metadata": {"uid": job.monitor["metadata"]["uid"]}, "status": status}  # not for a successor
        try:
            await in_thread(partial(self._api.request, "PATCH", path, None, body, MERGE))
        except ApiError as error:
            if not quiet:
                log.warning("the status of the monitor %s/%s: %s", namespace, name, error)
            return False
        job.sent = status
        return True
