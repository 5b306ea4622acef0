"""Builds the writes for a cordon that can be told from an administrator's, even after a crash."""

from __future__ import annotations

from agent.cluster.node import Node
from agent.cluster.writes import Write, merge

MARK = "accelnode.io/cordoned"
_MANAGER = "accelnode-cordon"
_UNTRACKED = "before-first-apply"  # the server's name for writes from before it kept track of a Node


def is_ours(node: Node) -> bool:
    """Whether the agent set this cordon. Someone who uncordons and cordons again takes the field over."""
    owners = {name for name, owned in node.fields.items() if "f:unschedulable" in owned.get("f:spec", {})}
    return MARK in node.annotations and owners <= {_MANAGER, _UNTRACKED}


def cordon(node: Node, why: str) -> Write | None:
    if node.unschedulable:
        return None
    metadata = {"resourceVersion": node.version, "annotations": {MARK: why}}
    return merge(node, _MANAGER, {"metadata": metadata, "spec": {"unschedulable": True}}, "cordoning")


def uncordon(node: Node) -> Write | None:
    if MARK not in node.annotations:
        return None
    metadata = {"resourceVersion": node.version, "annotations": {MARK: None}}
    spec = {"unschedulable": None} if is_ours(node) else {}
    return merge(node, _MANAGER, {"metadata": metadata, "spec": spec}, "uncordoning")
