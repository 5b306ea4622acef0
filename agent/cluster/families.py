"""Detects when the project that owns a label family, such as NFD, is itself labelling a Node."""

from __future__ import annotations

from agent.cluster.node import Node
from probes.vendors.families import label_families

_NFD_LIST = "nfd.node.kubernetes.io/feature-labels"
_FAMILIES = label_families()
_IGNORED_KEYS = tuple(prefix for family in _FAMILIES.values() for prefix in family.except_keys)


def family_of(key: str) -> str | None:
    return next((name for name, family in _FAMILIES.items() if key.startswith(family.keys)), None)


def families_with_owners(node: Node) -> set[str]:
    """The families that their own project writes on this Node, by field managers and by tell-tale keys.

    Managers alone are not enough: writing a value that is already there earns no ownership on the server.
    """
    managed = [
        key
        for key, managers in node.managers.items()
        if not all(name.startswith(("accelnode", "kubectl", "kubelet")) for name in managers)
        and not key.startswith(_IGNORED_KEYS)
    ]
    managed += node.annotations.get(_NFD_LIST, "").split(",")  # what NFD has published for others
    return {
        name
        for name, family in _FAMILIES.items()
        if any(key.startswith(family.traces) for key in (*node.labels, *node.annotations))
        or any(key.startswith(family.keys) for key in managed)
    }
