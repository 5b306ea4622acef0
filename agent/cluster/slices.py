"""This node's ResourceSlices. The kubelet deletes them whenever it starts, so they are watched."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from agent.allocation.offer import DRA_DRIVER, Claimable
from agent.cluster.api import Api, ApiError, Json
from agent.cluster.node import Node
from agent.cluster.watch import Watch
from agent.cluster.writes import Write
from agent.concurrency.tasks import wait_for_event
from agent.concurrency.threads import in_thread
from modules.verdict import Verdict, failed, waiting

log = logging.getLogger(__name__)

GROUP = "/apis/resource.k8s.io/v1"
_PATH = f"{GROUP}/resourceslices"
_DEVICES_PER_SLICE = 128
_SPACING = 0.5
_WATCHING, _WRITING = "watching ResourceSlices", "writing ResourceSlices"
_PUBLISHING = waiting("registering", "publishing this node's ResourceSlices")


def _selector(node: str) -> dict[str, str]:
    return {"fieldSelector": f"spec.nodeName={node},spec.driver={DRA_DRIVER}"}


def delete_slices(api: Api, node: str, *, dry_run: bool) -> list[str]:
    names = [item["metadata"]["name"] for item in api.request("GET", _PATH, _selector(node))["items"] or ()]
    for name in () if dry_run else names:
        api.request("DELETE", f"{_PATH}/{name}")
    return names


def _device_json(device: Claimable) -> Json:
    attributes = {
        name: {"string" if isinstance(value, str) else "int": value}
        for name, value in device.attributes.items()
    }
    capacity = {"capacity": {"memory": {"value": _quantity(device.mebibytes)}}} if device.mebibytes else {}
    return {"name": device.name, "attributes": attributes, **capacity}


def _quantity(amount: int) -> str:
    """Formats MiB in the server's canonical form, or every comparison would find a difference."""
    units = ["Mi", "Gi", "Ti"]
    while amount % 1024 == 0 and len(units) > 1:
        amount, units = amount // 1024, units[1:]
    return f"{amount}{units[0]}"


def slice_writes(node: Node, devices: Iterable[Claimable], existing: Mapping[str, Json]) -> list[Write]:
    """The writes that make the server's slices list the offered devices. Empty if they already do."""
    listed = [_device_json(device) for device in devices if device.offered]
    starts = range(0, len(listed), _DEVICES_PER_SLICE)
    prefix = f"{node.name[:230].rstrip('.-')}-accelnode-"
    wanted = {f"{prefix}{index}": listed[at : at + _DEVICES_PER_SLICE] for index, at in enumerate(starts)}
    generations = {item["spec"]["pool"]["generation"] for item in existing.values()}
    if (
        wanted == {name: item["spec"].get("devices") for name, item in existing.items()}
        and len(generations) < 2
    ):
        return []
    pool = {
        "name": node.name,
        "generation": max(generations, default=0) + 1,
        "resourceSliceCount": len(wanted),
    }
    owner = {"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid, "controller": True}
    writes = [Write("DELETE", f"{_PATH}/{name}", {}) for name in existing.keys() - wanted.keys()]
    for name, some in wanted.items():
        metadata: Json = {"name": name, "ownerReferences": [owner]}
        body = {
            "metadata": metadata,
            "spec": {"driver": DRA_DRIVER, "nodeName": node.name, "pool": pool, "devices": some},
        }
        if name in existing:
            metadata["resourceVersion"] = existing[name]["metadata"]["resourceVersion"]
        writes.append(
            Write("PUT", f"{_PATH}/{name}", body) if name in existing else Write("POST", _PATH, body)
        )
    return writes


class SliceService:
    def __init__(
        self,
        api: Api,
        name: str,
        node: Callable[[], Node | None],
        on_change: Callable[[], None],
        on_error: Callable[[str, ApiError | None], None] = lambda *_: None,
    ) -> None:
        self.trouble: Verdict | None = _PUBLISHING
        self._api = api
        self._name = name
        self._node = node
        self._on_change = on_change
        self._on_error = on_error  # given a task, and its error or None
        self._devices: tuple[Claimable, ...] | None = None
        self._existing: dict[str, Json] | None = None
        self._troubles: dict[str, Verdict] = {}  # by task
        self._published = False
        self._watch_is_down = False
        self._wake = asyncio.Event()

    def publish(self, devices: Iterable[Claimable]) -> None:
        self._devices = tuple(devices)
        self._wake.set()

    async def run(self) -> None:
        watch = Watch(
            self._api,
            _PATH,
            _selector(self._name),
            self._listed,
            self._changed,
            on_error=partial(self._report, _WATCHING),
            on_watching=partial(self._report, _WATCHING, None),
        )
        try:
            await asyncio.gather(watch.run(), self._write())
        finally:
            for task in (_WATCHING, _WRITING):
                self._on_error(task, None)

    def _listed(self, items: list[Json]) -> None:
        self._existing = {item["metadata"]["name"]: item for item in items}
        self._wake.set()

    def _changed(self, kind: str, item: Json) -> None:
        if self._existing is not None and kind == "DELETED":
            self._existing.pop(item["metadata"]["name"], None)
        elif self._existing is not None:
            self._existing[item["metadata"]["name"]] = item
        self._wake.set()

    def _written(self, write: Write, answer: Json) -> None:
        """Applies our own write to the cache while the watch is down, or each pass would repeat it."""
        if self._watch_is_down and write.method == "DELETE":
            self._changed("DELETED", {"metadata": {"name": write.path.rpartition("/")[2]}})
        elif self._watch_is_down:
            self._changed("MODIFIED", answer)

    def _report(self, task: str, error: ApiError | None) -> None:
        """Records an error or recovery per task, so that a good write does not hide a failing watch."""
        if task == _WATCHING:
            self._watch_is_down = error is not None
        self._on_error(task, None if error and error.status in (404, 409) else error)
        if error is None:
            self._troubles.pop(task, None)
        elif error.status == 404 and self._existing is None:
            message = (
                "this cluster does not serve resource.k8s.io/v1, so it has no Dynamic Resource Allocation"
            )
            remedy = "It needs Kubernetes 1.34. Use device-plugin mode."
            self._troubles[task] = failed("dra-unsupported", message, remedy)
        elif error.status not in (
            None,
            404,
            409,
            410,
            429,
        ):  # the cluster output reports outages and overload
            remedy = "Check the agent's permissions." if error.status in (401, 403) else ""
            self._troubles[task] = failed("api-error", f"ResourceSlices: {error}", remedy)
        trouble = next(iter(self._troubles.values()), None if self._published else _PUBLISHING)
        if trouble != self.trouble:
            self.trouble = trouble
            self._on_change()

    async def _write(self) -> None:
        backoff = self._api.backoff
        while True:
            await wait_for_event(self._wake, None)
            await backoff.wait(_WRITING)
            if (node := self._node()) is None or self._existing is None or self._devices is None:
                continue
            try:
                for write in (writes := slice_writes(node, self._devices, self._existing)):
                    answer = await in_thread(partial(write.send, self._api))
                    self._written(write, answer)
            except ApiError as error:
                backoff.failed(_WRITING, error)
                self._report(_WRITING, error)
                self._wake.set()
                continue
            self._published = True
            self._report(_WRITING, None)
            backoff.reset(_WRITING)
            await asyncio.sleep(_SPACING if writes else 0)  # lets the watch deliver our own writes
