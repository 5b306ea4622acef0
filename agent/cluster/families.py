"""Other projects' label families, and the traces that show their real owner is at work."""

from __future__ import annotations

from msgspec import Struct

from agent.cluster.node import Node

_NFD_LIST = "nfd.node.kubernetes.io/feature-labels"


class Family(Struct, frozen=True):
    """Both are prefixes."""

    keys: tuple[str, ...]
    traces: tuple[str, ...]  # labels and annotations that only the owner writes


_FAMILIES = {
    "nfd": Family(("feature.node.kubernetes.io/",), ("nfd.node.kubernetes.io/",)),
    "gpuFeatureDiscovery": Family(
        ("nvidia.com/gpu.", "nvidia.com/cuda.", "nvidia.com/mig."),
        ("nvidia.com/gfd.timestamp", "nvidia.com/gpu.deploy.gpu-feature-discovery"),
    ),
    "networkOperator": Family(("network.nvidia.com/",), ("nvidia.com/ofed-driver-upgrade",)),
}


def family_of(key: str) -> str | None:
    return next((name for name, family in _FAMILIES.items() if key.startswith(family.keys)), None)


def families_with_owners(node: Node) -> set[str]:
    """Writing a value that is already there earns no ownership on the server, so traces count too."""
    managed = [
        key
        for key, managers in node.managers.items()
        if not all(name.startswith(("accelnode", "kubectl", "kubelet")) for name in managers)
        and not key.startswith("nvidia.com/gpu.deploy.")
    ]
    managed += node.annotations.get(_NFD_LIST, "").split(",")  # what NFD has published for others
    return {
        name
        for name, family in _FAMILIES.items()
        if any(key.startswith(family.traces) for key in (*node.labels, *node.annotations))
        or any(key.startswith(family.keys) for key in managed)
    }
