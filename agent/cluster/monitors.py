"""Follows PodUsageMonitors, and records the pods among them that are on this node."""

from __future__ import annotations

import asyncio
import json
import logging
import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from msgspec import Struct

from agent.cluster.api import MERGE, Api, ApiError, Json
from agent.cluster.errors import printable
from agent.cluster.pods import key_of
from agent.cluster.watch import Watch
from agent.concurrency.tasks import wait_for_event
from agent.concurrency.threads import in_thread
from agent.configuration.schema import MonitorsConfig
from agent.state import NodeState, Sample
from agent.usage.logs import LogError, UsageLogs, log_name
from agent.usage.recorder import MIRROR_ANNOTATION, Readings, Recorder
from modules.verdict import Verdict, failed, ready, skipped, waiting
from probes.root import HostRoot

log = logging.getLogger(__name__)

_GROUP = "/apis/accelnode.io/v1alpha1"
MAX_MONITORS = 1000  # that record on one node at a time
_MONITORS, _PODS, _STATUS = "watching PodUsageMonitors", "watching pods", "writing a monitor's status"
_WITHOUT_CRD = 60.0  # the longest back-off while the CRD is missing or forbidden
_LINGER = 300.0  # how long pods are still watched after the last monitor has gone
_SPACING = 0.1  # between passes, however fast monitors change
_STATUS_KEYS = ("phase", "reason", "message", "node", "logPath", "podUID")
_ENDINGS = {
    "Succeeded": ("Completed", "PodSucceeded"),
    "Failed": ("Failed", "PodFailed"),
    "Deleted": ("Completed", "PodDeleted"),
}
_ENDED = ("Completed", "Failed")

Key = tuple[str, str]  # namespace, name
Latest = Callable[[], tuple[NodeState | None, Mapping[str, Sample]]]


def _trim(item: Json) -> Json:
    """Keeps only the fields in use: tenants set these objects' size, and each agent sees every monitor."""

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


def _phase(pod: Json) -> str:
    phase: str = pod["status"].get("phase", "Pending")
    # The kubelet ends a pod that is being deleted as Failed, if a container had to be killed.
    return "Deleted" if phase in _ENDINGS and "deletionTimestamp" in pod["metadata"] else phase


class _Objects(Struct):
    wake: asyncio.Event
    wanted: Callable[[Json], bool] = lambda _: True
    items: dict[Key, Json] | None = None  # None until they have been listed

    def listed(self, items: list[Json]) -> None:
        self.items = {key_of(item): item for item in items if self.wanted(item)}
        self.wake.set()

    def changed(self, kind: str, item: Json) -> None:
        if self.items is None:
            return
        if kind != "DELETED" and self.wanted(item):
            self.items[key_of(item)] = item
            self.wake.set()
        elif self.items.pop(key_of(item), None):
            self.wake.set()


class _Job(Struct):
    recorder: Recorder
    monitor: Json
    pod: Json
    phase: str | None = None  # as last recorded
    due: float = -math.inf
    status: Json = {}
    sent: Json | None = None
    refusals: int = 0  # how often in a row the API server has refused its status

    @property
    def ended(self) -> bool:
        return self.status.get("phase") in _ENDED

    @property
    def unsent(self) -> bool:
        # The status that we last sent is newer than the one from the watch.
        known = self.sent or self.monitor["status"]
        return any(known.get(key) != value for key, value in self.status.items())


class MonitorService:
    def __init__(
        self, api: Api, node: str, host: HostRoot, base: Path, config: MonitorsConfig, latest: Latest
    ) -> None:
        self._api = api
        self._node = node
        self._host = host
        self._config = config
        self._logs = UsageLogs(base, config)
        self._latest = latest
        self._wake = asyncio.Event()
        self._monitors, self._pods = _Objects(self._wake, self._may_be_ours), _Objects(self._wake)
        self._jobs: dict[str, _Job] = {}  # by the monitor's uid
        self._skipped: Verdict | None = None
        self._troubles: dict[str, ApiError] = {}  # by task
        self._unsent = asyncio.Event()

    @property
    def verdict(self) -> Verdict:
        if self._skipped:
            return self._skipped
        for task, error in list(self._troubles.items()):
            return failed("api-error", f"{task}: {error}", "")
        if pause := self._api.backoff.paused():
            return failed("api-error", str(pause), "")
        if self._monitors.items is None:
            return waiting("connecting", "connecting to the API server")
        return ready("written", "watching PodUsageMonitors")

    @verdict.setter
    def verdict(self, verdict: Verdict) -> None:
        """Says why the service was stopped."""
        self._skipped = verdict

    async def watch(self) -> None:
        def listed(items: list[Json]) -> None:
            self._skipped = None
            self._monitors.listed(items)

        def failing(error: ApiError) -> None:
            if error.status == 404 or (error.status == 403 and self._monitors.items is None):
                self._monitors.items = None
                self._wake.set()
                self._skipped = skipped("no-monitors", f"PodUsageMonitors cannot be listed: {error}")
            else:
                self._skipped, self._troubles[_MONITORS] = None, error

        await Watch(
            self._api,
            f"{_GROUP}/podusagemonitors",
            {},
            listed,
            self._monitors.changed,
            failing,
            _trim,
            quiet=True,
            on_watching=partial(self._recovered, _MONITORS),
            longest_if_absent=_WITHOUT_CRD,
        ).run()

    async def _watch_pods(self) -> None:
        await Watch(
            self._api,
            "/api/v1/pods",
            {"fieldSelector": f"spec.nodeName={self._node}"},
            self._pods.listed,
            self._pods.changed,
            lambda error: self._troubles.update({_PODS: error}),
            _trim,
            on_watching=partial(self._recovered, _PODS),
        ).run()

    def _recovered(self, task: str) -> None:
        self._troubles.pop(task, None)

    def _may_be_ours(self, monitor: Json) -> bool:
        status = monitor["status"]
        return status.get("phase") not in _ENDED and status.get("node", self._node) == self._node

    async def record(self) -> None:
        """Writes the usage logs. Pods are watched only while a monitor may be ours, plus `_LINGER`."""
        while True:
            while not self._monitors.items:
                await wait_for_event(self._wake, None)
            watching, until = asyncio.create_task(self._watch_pods()), 0.0
            try:
                while self._monitors.items or time.monotonic() < until:
                    until = time.monotonic() + _LINGER if self._monitors.items else until
                    self._match_jobs()
                    await self._record_due()
                    due = min([until, *(job.due for job in self._jobs.values() if not job.ended)])
                    await asyncio.sleep(_SPACING)
                    await wait_for_event(self._wake, max(due - time.monotonic(), 0.0))
                    if watching.done():
                        watching.result()
            finally:
                watching.cancel()
                self._pods.items, self._jobs = None, {}
                self._recovered(_PODS)

    def _match_jobs(self) -> None:
        monitors = (self._monitors.items or {}).values()
        jobs = {each["metadata"]["uid"]: job for each in monitors if (job := self._job(each))}
        if self._jobs.keys() - jobs.keys():
            self._unsent.set()  # a status that could not be written may belong to a job that has gone
        self._jobs = jobs
        running = [job for job in jobs.values() if not job.ended and _phase(job.pod) not in _ENDINGS]
        # A monitor that is already recording, or was before a restart, keeps its place under the limit.
        running.sort(key=lambda job: not (job.status or "podUID" in job.monitor["status"]))
        for job in running[MAX_MONITORS:]:
            message = f"the node already records {MAX_MONITORS:,} pods, which is its limit"
            job.status = self._status(job, "Failed", "TooManyMonitors") | {"message": message}
            self._unsent.set()

    def _job(self, monitor: Json) -> _Job | None:
        if self._pods.items is None:
            return None
        pod, job = self._pods.items.get(key_of(monitor)), self._jobs.get(monitor["metadata"]["uid"])
        uid = job.pod["metadata"]["uid"] if job else monitor["status"].get("podUID")
        if uid and (pod is None or pod["metadata"]["uid"] != uid):
            # The pod is gone, perhaps since before this agent started, and a new pod may have its name.
            pod = {
                "metadata": monitor["metadata"] | {"uid": uid, "annotations": {}},
                "status": {"phase": "Deleted"},
            }
        if pod is None:
            return None
        job = job or _Job(Recorder(self._host), monitor, pod)
        job.monitor, job.pod = monitor, pod
        return job

    async def _record_due(self) -> None:
        """Writes every log line that is due, in one thread and from one reading of the host."""
        now, due = time.monotonic(), []
        for job in self._jobs.values():
            if not job.ended and ((phase := _phase(job.pod)) != job.phase or now >= job.due):
                speed = float(job.monitor["spec"].get("speed", 30))
                # A line that is a little late does not push back the ones after it.
                since = job.due if job.due <= now < job.due + speed / 2 else now
                job.phase, job.due = phase, since + speed
                due.append(job)

        def write() -> list[Json]:
            readings = Readings.take(self._host, *self._latest())
            return [self._write_line(job, _phase(job.pod), readings) for job in due]

        for job, status in zip(due, await in_thread(write) if due else (), strict=True):
            job.status = status
            if job.unsent:
                self._unsent.set()

    def _status(self, job: _Job, phase: str, reason: str) -> Json:
        uid = job.pod["metadata"]["uid"]
        return {"node": self._node, "podUID": uid, "phase": phase, "reason": reason, "message": None}

    def _write_line(self, job: _Job, phase: str, readings: Readings) -> Json:
        monitor, metadata = job.monitor, job.monitor["metadata"]
        status = self._status(job, *_ENDINGS.get(phase, ("Running", "Recording")))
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
            self._logs.append(name, json.dumps(job.recorder.line(job.pod, phase, readings)).encode() + b"\n")
        except LogError as error:
            status |= {"message": str(error)} | ({} if phase in _ENDINGS else {"reason": error.reason})
        return status

    async def report(self) -> None:
        """Writes the monitors' status, on its own task so that a slow server leaves no gap in the logs."""
        while True:
            await wait_for_event(self._unsent, None)
            await self._api.backoff.wait(_STATUS)
            # A round ends at its first failure, so jobs that were refused go last and block no others.
            unsent = sorted((job for job in self._jobs.values() if job.unsent), key=lambda job: job.refusals)
            for job in unsent:
                if not await self._send_status(job):
                    self._unsent.set()
                    break
            else:
                self._recovered(_STATUS)

    async def _send_status(self, job: _Job) -> bool:
        status, (namespace, name) = job.status, key_of(job.monitor)
        path = f"{_GROUP}/namespaces/{namespace}/podusagemonitors/{name}/status"
        # The uid keeps the patch off a new monitor with the same name.
        body = {"metadata": {"uid": job.monitor["metadata"]["uid"]}, "status": status}
        try:
            await in_thread(partial(self._api.request, "PATCH", path, None, body, MERGE))
        except ApiError as error:
            if error.status == 404:  # the monitor has just been deleted
                job.sent = status
                return True
            job.refusals += 1
            if self._api.backoff.failed(_STATUS, error) == 1:
                log.warning("the status of the monitor %s: %s", printable(f"{namespace}/{name}"), error)
            self._troubles[_STATUS] = error
            return False
        self._api.backoff.reset(_STATUS)
        job.sent, job.refusals = status, 0
        return True
