"""Which of other projects' label families have their real owner at work on a Node."""

from __future__ import annotations

from agent.cluster.node import Node
from probes.vendors.families import label_families

_NFD_LIST = "nfd.node.kubernetes.io/feature-labels"
_FAMILIES = label_families()
_PROVE_NOTHING = tuple(prefix for family in _FAMILIES.values() for prefix in family.except_keys)


def family_of(key: str) -> str | None:
    return next((name for name, family in _FAMILIES.items() if key.startswith(family.keys)), None)


def families_with_owners(node: Node) -> set[str]:
    """Writing a value that is already there earns no ownership on the server, so traces count too."""
    managed = [
        key
        for key, managers in node.managers.items()
        if not all(name.startswith(("accelnode", "kubectl", "kubelet")) for name in managers)
        and not key.startswith(_PROVE_NOTHING)
    ]
    managed += node.annotations.get(_NFD_LIST, "").split(",")  # what NFD has published for others
    return {
        name
        for name, family in _FAMILIES.items()
        if any(key.startswith(family.traces) for key in (*node.labels, *node.annotations))
        or any(key.startswith(family.keys) for key in managed)
    }
