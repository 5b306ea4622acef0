"""The parts of a Node object that we read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from msgspec import Struct

from agent.cluster.api import Api, ApiError, Json


class Node(Struct, frozen=True):
    name: str
    uid: str
    version: str
    labels: Mapping[str, str]
    annotations: Mapping[str, str]
    managers: Mapping[str, frozenset[str]]  # label -> the field managers that own it
    taints: tuple[Json, ...]
    conditions: Mapping[str, Json]
    allocatable: Mapping[str, str]
    unschedulable: bool
    addresses: tuple[str, ...]  # by which the cluster reaches it
    fields: Mapping[str, Json]  # field manager -> what it owns outside the status
    boot_id: str | None = None

    @classmethod
    def from_json(cls, node: Json) -> Node:
        metadata, status = node["metadata"], node.get("status", {})
        managers = defaultdict(set)
        for entry in metadata.get("managedFields", ()):
            for field in entry.get("fieldsV1", {}).get("f:metadata", {}).get("f:labels", {}):
                managers[field.removeprefix("f:")].add(entry.get("manager", ""))
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            version=metadata["resourceVersion"],
            labels=metadata.get("labels", {}),
            annotations=metadata.get("annotations", {}),
            managers={label: frozenset(names) for label, names in managers.items()},
            taints=tuple(node.get("spec", {}).get("taints", ())),
            conditions={condition["type"]: condition for condition in status.get("conditions", ())},
            allocatable=status.get("allocatable", {}),
            unschedulable=node.get("spec", {}).get("unschedulable", False),
            addresses=tuple(a["address"] for a in status.get("addresses", ()) if a["type"] == "InternalIP"),
            fields={
                entry.get("manager", ""): entry.get("fieldsV1", {})
                for entry in metadata.get("managedFields", ())
                if not entry.get("subresource")
            },
            boot_id=status.get("nodeInfo", {}).get("bootID"),
        )

    @classmethod
    def fetch(cls, api: Api, name: str) -> Node:
        """Reads the Node through a list, because the agent's smallest role does not allow `get`."""
        with api.backoff.attempt("reading the Node"):
            items = api.request("GET", "/api/v1/nodes", {"fieldSelector": f"metadata.name={name}"})["items"]
        if not items:
            raise ApiError(f"the cluster has no Node named {name}", 404)
        return cls.from_json(items[0])

    @property
    def ending_boot(self) -> str | None:
        """The boot id if a graceful node shutdown has begun, which only the Ready message shows."""
        return (
            self.boot_id
            if "node is shutting down" in self.conditions.get("Ready", {}).get("message", "")
            else None
        )

    def owned_by(self, manager: str) -> dict[str, str]:
        return {key: value for key, value in self.labels.items() if manager in self.managers.get(key, ())}

    def annotated_by(self, manager: str) -> dict[str, str]:
        owned = self.fields.get(manager, {}).get("f:metadata", {}).get("f:annotations", {})
        return {key: value for key, value in self.annotations.items() if f"f:{key}" in owned}

    def is_older_than(self, other: Node) -> bool:
        comparable = self.uid == other.uid and self.version.isdigit() and other.version.isdigit()
        return comparable and int(self.version) < int(other.version)
