"""Runs a cleanup pod on every Node that an agent has marked, and waits for them.

The chart's Job does this, because Helm would not wait for a DaemonSet in a hook.
"""

from __future__ import annotations

import logging
import secrets
import time
from collections import deque
from collections.abc import Iterator, Mapping

from msgspec import Struct

from agent.cluster.api import Api, ApiError, Json, pages
from agent.cluster.backoff import Backoff
from agent.cluster.errors import printable
from agent.cluster.writes import CONDITION
from agent.fleet.keys import DOMAIN

log = logging.getLogger(__name__)

_RUN_LABEL = "accelnode.io/sweep"
_PAGE = 250
_PAUSE = 1.0
_DELETE_PATIENCE = 20.0  # total seconds to spend on Retry-After while deleting
_NODES, _CREATING, _LISTING = "listing the Nodes", "creating the pods", "listing the pods"

Troubles = dict[str, str]  # by node: why it is not clean


class PodTemplate(Struct, frozen=True):
    name: str  # the prefix of each pod's name
    namespace: str
    labels: dict[str, str]
    spec: Json


def run_everywhere(
    api: Api, template: PodTemplate, selector: str, patience: float
) -> tuple[list[str], Troubles]:
    """Returns the nodes that are clean, and the others. Raises ApiError if the Nodes cannot be listed."""
    give_up = time.monotonic() + patience
    backoff = Backoff(time.monotonic)
    ready = _marked_nodes(api, backoff, selector, give_up)
    pods = _Pods(api, backoff, template, [name for name in ready if ready[name]])
    try:
        while not pods.advance(give_up) and time.monotonic() < give_up:
            time.sleep(_PAUSE)
    finally:
        pods.delete()
    down = {name: "it is not Ready" for name in ready if not ready[name]}
    late = {name: f"not finished after {patience:g} s: {state}" for name, state in pods.unfinished.items()}
    return sorted(pods.succeeded), dict(sorted((down | late | pods.failed).items()))


def _marked_nodes(api: Api, backoff: Backoff, selector: str, give_up: float) -> dict[str, bool]:
    """Maps each Node with our labels or condition to whether it is Ready.

    The filtering is done here because the server cannot select labels by prefix.
    """
    while True:
        try:
            return {
                printable(node["metadata"]["name"]): _conditions(node).get("Ready") == "True"
                for node in _list(api, "/api/v1/nodes", selector)
                if _is_marked(node)
            }
        except ApiError as error:
            # Retry a 403 too: our role was bound a moment ago, and may not be in effect yet.
            backoff.failed(_NODES, error)
            if error.status == 400 or time.monotonic() + error.retry_after >= give_up:
                raise
            time.sleep(max(min(backoff.delay(_NODES), give_up - time.monotonic()), 0))


def _is_marked(node: Json) -> bool:
    labels = node["metadata"].get("labels", ())
    return CONDITION in _conditions(node) or any(key.startswith(DOMAIN) for key in labels)


def _conditions(node: Json) -> Mapping[str, str]:
    return {each["type"]: each["status"] for each in node.get("status", {}).get("conditions", ())}


def _list(api: Api, path: str, selector: str) -> Iterator[Json]:
    for page in pages(api, path, {"labelSelector": selector}, _PAGE):
        yield from page["items"]


class _Pods:
    """The pods of one cleanup. Each has a fixed name, so a request whose answer was lost can be repeated."""

    def __init__(self, api: Api, backoff: Backoff, template: PodTemplate, nodes: list[str]) -> None:
        self._api = api
        self._backoff = backoff
        self._template = template
        self._path = f"/api/v1/namespaces/{template.namespace}/pods"
        self._run = secrets.token_hex(3)
        self._names = {node: f"{template.name}-{self._run}-{n}" for n, node in enumerate(nodes)}
        self._to_create = deque(nodes)
        self._asked_for: set[str] = set()
        self.unfinished: Troubles = dict.fromkeys(nodes, "no pod was created")
        self.failed: Troubles = {}
        self.succeeded: set[str] = set()

    def advance(self, give_up: float) -> bool:
        """Creates the missing pods and reads their status. True once every pod has ended."""
        while self._to_create and time.monotonic() < give_up and not self._backoff.delay(_CREATING):
            node = self._to_create.popleft()
            try:
                self._create(node)
                self._backoff.reset(_CREATING)
            except ApiError as error:
                self._failed(_CREATING, error)
                self._to_create.append(node)  # last, so that one node's refusal does not stop the others
                self.unfinished |= {each: str(error) for each in self._to_create if each in self.unfinished}
        if len(self._to_create) < len(self._names) and not self._backoff.delay(_LISTING):
            try:
                for pod in _list(self._api, self._path, f"{_RUN_LABEL}={self._run}"):
                    self._see(pod["spec"]["nodeName"], pod.get("status", {}))
                self._backoff.reset(_LISTING)
            except ApiError as error:
                self._failed(_LISTING, error)
        return not self.unfinished

    def _failed(self, task: str, error: ApiError) -> None:
        self._backoff.note_retry_after(error)
        if self._backoff.failed(task, error) == 1:
            log.warning("%s: %s", task, error)

    def _create(self, node: str) -> None:
        if node not in self.unfinished:  # the reply to an earlier POST was lost, and the pod has run since
            return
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
                raise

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
        left, patience = deque(sorted(self._asked_for)), _DELETE_PATIENCE
        while left:
            name = self._names[left[0]]
            try:
                # With a grace period, the pod of an unreachable node would never go away.
                self._api.request("DELETE", f"{self._path}/{name}", {"gracePeriodSeconds": "0"})
            except ApiError as error:
                if 0 < error.retry_after <= patience:
                    patience -= error.retry_after
                    time.sleep(error.retry_after)
                    continue
                if error.status != 404:
                    log.warning("deleting the pod %s: %s", name, error)
                if error.status is None or error.retry_after:
                    return  # the remaining deletions would fail in the same way
            left.popleft()


def _describe(status: Json) -> str:
    """The last line of the container's termination message, or the kubelet's reason for not starting it."""
    states = [state for each in status.get("containerStatuses", ()) for state in each["state"].values()]
    for source in (*states, status):
        if text := source.get("message", "").strip() or source.get("reason"):
            return printable(text.splitlines()[-1])
    return f"its pod is {printable(status.get('phase', 'Pending'))}"
