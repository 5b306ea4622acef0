"""This node's ResourceSlices. The kubelet deletes them whenever it starts, so they are watched."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from agent.cluster.api import Api, ApiError, Json
from agent.cluster.node import Node
from agent.cluster.watch import Watch
from agent.cluster.writes import Write
from agent.concurrency import backoff, in_thread, wait_for_event
from agent.offer import DRA_DRIVER, Claimable
from modules.verdict import Verdict, failed, waiting

log = logging.getLogger(__name__)

GROUP = "/apis/resource.k8s.io/v1"
_PATH = f"{GROUP}/resourceslices"
_DEVICES_PER_SLICE = 128
_SPACING = 0.5
_LONGEST_BACKOFF = 30.0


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
    """In the form that the server stores, or each comparison would find a difference."""
    units = ["Mi", "Gi", "Ti"]
    while amount % 1024 == 0 and len(units) > 1:
        amount, units = amount // 1024, units[1:]
    return f"{amount}{units[0]}"


def slice_writes(node: Node, devices: Iterable[Claimable], existing: Mapping[str, Json]) -> list[Write]:
    """None while the server has what it should. Pure."""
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
        self, api: Api, name: str, node: Callable[[], Node | None], on_change: Callable[[], None]
    ) -> None:
        self.trouble: Verdict | None = waiting("registering", "publishing this node's ResourceSlices")
        self._api = api
        self._name = name
        self._node = node
        self._on_change = on_change
        self._devices: tuple[Claimable, ...] | None = None
        self._existing: dict[str, Json] | None = None
        self._failures = 0
        self._wake = asyncio.Event()

    def publish(self, devices: Iterable[Claimable]) -> None:
        self._devices = tuple(devices)
        self._wake.set()

    async def run(self) -> None:
        watch = Watch(self._api, _PATH, _selector(self._name), self._listed, self._changed, self._failed)
        await asyncio.gather(watch.run(), self._write())

    def _listed(self, items: list[Json]) -> None:
        self._existing = {item["metadata"]["name"]: item for item in items}
        self._wake.set()

    def _changed(self, kind: str, item: Json) -> None:
        if self._existing is not None and kind == "DELETED":
            self._existing.pop(item["metadata"]["name"], None)
        elif self._existing is not None:
            self._existing[item["metadata"]["name"]] = item
        self._wake.set()

    def _failed(self, error: ApiError) -> float:
        self._failures += 1
        if error.status == 404 and self._existing is None:
            message = (
                "this cluster does not serve resource.k8s.io/v1, so it has no Dynamic Resource Allocation"
            )
            self._report(
                failed("dra-unsupported", message, "It needs Kubernetes 1.34. Use device-plugin mode.")
            )
        elif error.status not in (None, 404, 409):  # an outage is the cluster output's to report
            self._report(failed("api-error", f"ResourceSlices: {error}", "Check the agent's permissions."))
        return backoff(self._failures, _LONGEST_BACKOFF)

    def _report(self, trouble: Verdict | None) -> None:
        if trouble != self.trouble:
            self.trouble = trouble
            self._on_change()

    async def _write(self) -> None:
        while True:
            await wait_for_event(self._wake, None)
            if (node := self._node()) is None or self._existing is None or self._devices is None:
                continue
            try:
                for write in (writes := slice_writes(node, self._devices, self._existing)):
                    await in_thread(partial(write.send, self._api))
                self._failures = 0
                self._report(None)
                await asyncio.sleep(_SPACING if writes else 0)  # in which the watch brings them back
            except ApiError as error:
                await asyncio.sleep(self._failed(error))
                self._wake.set()
