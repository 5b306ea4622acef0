"""Runs one pod on every Node that an agent has marked, and waits for them. Helm can wait only for a Job."""

from __future__ import annotations

import logging
import secrets
import time
from collections.abc import Iterator, Mapping

from msgspec import Struct

from agent.cluster.api import Api, ApiError, Json, pages
from agent.cluster.writes import CONDITION

log = logging.getLogger(__name__)

_OUR_PREFIX = "accelnode.io/"
_RUN_LABEL = "accelnode.io/sweep"
_PAGE = 250
_PAUSE = 1.0

Troubles = dict[str, str]  # by node: why it is not clean


class PodTemplate(Struct, frozen=True):
    name: str  # the start of each pod's
    namespace: str
    labels: dict[str, str]
    spec: Json


def run_everywhere(
    api: Api, template: PodTemplate, selector: str, patience: float
) -> tuple[list[str], Troubles]:
    """Returns the nodes that are clean, and the others. Raises ApiError if the Nodes cannot be listed."""
    give_up = time.monotonic() + patience
    ready = _marked_nodes(api, selector, give_up)
    pods = _Pods(api, template, [name for name in ready if ready[name]])
    try:
        while not pods.advance(give_up) and time.monotonic() < give_up:
            time.sleep(_PAUSE)
    finally:
        pods.delete()
    down = {name: "it is not Ready" for name in ready if not ready[name]}
    late = {name: f"not finished after {patience:g} s: {state}" for name, state in pods.unfinished.items()}
    return sorted(pods.succeeded), dict(sorted((down | late | pods.failed).items()))


def _marked_nodes(api: Api, selector: str, give_up: float) -> dict[str, bool]:
    """Whether each is Ready. The server cannot select labels by their prefix."""
    while True:
        try:
            return {
                node["metadata"]["name"]: _conditions(node).get("Ready") == "True"
                for node in _list(api, "/api/v1/nodes", selector)
                if _is_marked(node)
            }
        except ApiError as error:
            # Our role was bound a moment ago, so a 403 may pass too.
            if error.status == 400 or time.monotonic() >= give_up:
                raise
            time.sleep(_PAUSE)


def _is_marked(node: Json) -> bool:
    labels = node["metadata"].get("labels", ())
    return CONDITION in _conditions(node) or any(key.startswith(_OUR_PREFIX) for key in labels)


def _conditions(node: Json) -> Mapping[str, str]:
    return {each["type"]: each["status"] for each in node.get("status", {}).get("conditions", ())}


def _list(api: Api, path: str, selector: str) -> Iterator[Json]:
    for page in pages(api, path, {"labelSelector": selector}, _PAGE):
        yield from page["items"]


class _Pods:
    """One sweep's pods. Each has a fixed name, so a request whose answer was lost can be repeated."""

    def __init__(self, api: Api, template: PodTemplate, nodes: list[str]) -> None:
        self._api = api
        self._template = template
        self._path = f"/api/v1/namespaces/{template.namespace}/pods"
        self._run = secrets.token_hex(3)
        self._names = {node: f"{template.name}-{self._run}-{n}" for n, node in enumerate(nodes)}
        self._created: set[str] = set()
        self._asked_for: set[str] = set()
        self.unfinished: Troubles = dict.fromkeys(nodes, "no pod was created")
        self.failed: Troubles = {}
        self.succeeded: set[str] = set()

    def advance(self, give_up: float) -> bool:
        """True once every pod has ended."""
        for node in [node for node in self.unfinished if node not in self._created]:
            if time.monotonic() < give_up:
                self._create(node)
        try:
            for pod in _list(self._api, self._path, f"{_RUN_LABEL}={self._run}"):
                self._see(pod["spec"]["nodeName"], pod.get("status", {}))
        except ApiError as error:
            log.warning("listing the pods: %s", error)
        return not self.unfinished

    def _create(self, node: str) -> None:
        labels = {**self._template.labels, _RUN_LABEL: self._run}
        pod = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": self._names[node], "labels": labels},
            "spec": {**self._template.spec, "nodeName": node},
        }
        self._asked_for.add(node)
        try:
            self._api.request("POST", self._path, body=pod)
        except ApiError as error:
            if error.status in (400, 422):
                self._end(node, str(error))
            elif error.status != 409:
                self.unfinished[node] = str(error)
                return
        self._created.add(node)

    def _see(self, node: str, status: Json) -> None:
        if node not in self.unfinished:
            return
        if status.get("phase") == "Succeeded":
            self._end(node, None)
        elif status.get("phase") == "Failed":
            self._end(node, _describe(status))
        else:
            self.unfinished[node] = _describe(status)

    def _end(self, node: str, failure: str | None) -> None:
        del self.unfinished[node]
        if failure:
            self.failed[node] = failure
        else:
            self.succeeded.add(node)

    def delete(self) -> None:
        for node in sorted(self._asked_for):
            try:
                # With a grace period, the pod of a node that has gone silent would stay for good.
                self._api.request("DELETE", f"{self._path}/{self._names[node]}", {"gracePeriodSeconds": "0"})
            except ApiError as error:
                if error.status != 404:
                    log.warning("deleting the pod %s: %s", self._names[node], error)
                if error.status is None:
                    return  # each of the others would wait out its deadline too


def _describe(status: Json) -> str:
    """The container's last words, or the kubelet's reason for not starting it."""
    states = [state for each in status.get("containerStatuses", ()) for state in each["state"].values()]
    for source in (*states, status):
        if text := source.get("message", "").strip() or source.get("reason"):
            return str(text.splitlines()[-1])
    return f"its pod is {status.get('phase', 'Pending')}"
