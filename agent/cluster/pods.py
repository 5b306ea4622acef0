"""Lists and evicts this node's pods, for a drain."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec import Struct

from agent.cluster.api import Api, ApiError, Json
from agent.cluster.errors import DisruptionBudgetError, printable
from agent.usage.recorder import MIRROR_ANNOTATION


class Pod(Struct, frozen=True):
    namespace: str
    name: str
    uid: str
    cgroup_uid: str  # a static pod runs under another UID than its mirror has
    labels: Mapping[str, str]
    node_selector: Mapping[str, str]
    resources: frozenset[str]
    controller: str | None  # its kind; Node for a static pod
    has_empty_dir: bool
    terminating: bool

    def __str__(self) -> str:
        return printable(f"{self.namespace}/{self.name}")

    @property
    def pinned(self) -> bool:
        """Whether it is a DaemonSet or static pod, which comes straight back even on a cordoned node."""
        return self.controller in ("DaemonSet", "Node")

    @classmethod
    def from_json(cls, pod: Json) -> Pod:
        metadata, spec = pod["metadata"], pod["spec"]
        mirror = metadata.get("annotations", {}).get(MIRROR_ANNOTATION)
        kinds = (owner["kind"] for owner in metadata.get("ownerReferences", ()) if owner.get("controller"))
        containers = (*spec.get("initContainers", ()), *spec["containers"])
        limits = (pair for each in containers for pair in each.get("resources", {}).get("limits", {}).items())
        return cls(
            namespace=metadata["namespace"],
            name=metadata["name"],
            uid=metadata["uid"],
            cgroup_uid=mirror or metadata["uid"],
            labels=metadata.get("labels", {}),
            node_selector=spec.get("nodeSelector", {}),
            resources=frozenset(name for name, amount in limits if amount != "0"),
            controller="Node" if mirror else next(kinds, None),
            has_empty_dir=any("emptyDir" in volume for volume in spec.get("volumes", ())),
            terminating="deletionTimestamp" in metadata,
        )


def list_pods(api: Api, node: str, labels: str = "") -> list[Pod]:
    """The node's pods that have not ended."""
    fields = f"spec.nodeName={node},status.phase!=Succeeded,status.phase!=Failed"
    with api.backoff.attempt("listing pods"):
        listing = api.request("GET", "/api/v1/pods", {"fieldSelector": fields, "labelSelector": labels})
    return [Pod.from_json(pod) for pod in listing["items"] or ()]


def evict(api: Api, pod: Pod) -> str | None:
    """Evicts the pod. Returns the server's reason if it refuses, as for an exhausted disruption budget."""
    body = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"namespace": pod.namespace, "name": pod.name},
        # The uid keeps the eviction off a new pod with the same name, perhaps on another node.
        "deleteOptions": {"preconditions": {"uid": pod.uid}},
    }
    try:
        with api.backoff.attempt(f"evicting {pod}"):
            try:
                api.request(
                    "POST", f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}/eviction", None, body
                )
            except DisruptionBudgetError as error:
                if error.retry_after:
                    raise
                return str(error)  # not a failure, so no back-off: the budget may have room at any moment
    except ApiError as error:
        return None if error.status in (404, 409) else str(error)
    return None


def key_of(item: Json) -> tuple[str, str]:
    return item["metadata"]["namespace"], item["metadata"]["name"]
