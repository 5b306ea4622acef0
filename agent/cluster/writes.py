"""Builds the writes that bring the Node in line with the node state, or None where it already is."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext

from msgspec import Struct

from agent.allocation import hami
from agent.cluster.api import MERGE, Api, Json
from agent.cluster.families import families_with_owners, family_of
from agent.cluster.node import Node
from agent.configuration.schema import ClusterConfig, Config
from agent.fleet.keys import READY_CONDITION, SUMMARY
from agent.fleet.summary import Summary, encode
from agent.state import OWN_FAMILY, Change, Labels, NodeState
from modules.verdict import Verdict
from probes.utf8 import cut_to_bytes

OWN_MANAGER = "accelnode"
SHARED_MANAGER = "accelnode-compat"
NOTES_MANAGER = "accelnode-notes"
HAMI_MANAGER = "accelnode-hami"
CONDITION = READY_CONDITION
_MESSAGE_BYTES = 1024


class Write(Struct, frozen=True):
    method: str
    path: str
    body: Json
    content_type: str = "application/json"
    query: Mapping[str, str] = {}
    task: str | None = None  # its task name in the back-off; None if the caller tracks failures itself

    def send(self, api: Api) -> Json:
        with api.backoff.attempt(self.task) if self.task else nullcontext():
            return api.request(self.method, self.path, self.query, self.body, self.content_type)


def apply(node: Node, manager: str, *, force: bool, metadata: Json, status: Json | None = None) -> Write:
    # With the uid, an apply cannot bring a deleted Node back.
    body: Json = {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": node.name, "uid": node.uid, **metadata},
    }
    return Write(
        "PATCH",
        f"/api/v1/nodes/{node.name}" + ("/status" if status else ""),
        body | ({"status": status} if status else {}),
        "application/apply-patch+yaml",
        {"fieldManager": manager, "force": str(force).lower()},
    )


def merge(node: Node, manager: str, body: Json, task: str | None = None) -> Write:
    return Write("PATCH", f"/api/v1/nodes/{node.name}", body, MERGE, {"fieldManager": manager}, task)


def own_labels(node: Node, state: NodeState) -> Write | None:
    wanted = dict(state.labels[OWN_FAMILY])
    if node.owned_by(OWN_MANAGER) == wanted or not state.facts.bus_readable:
        return None
    return apply(node, OWN_MANAGER, force=True, metadata={"labels": wanted})


def notes(node: Node, state: NodeState, summary: Summary | None = None) -> Write | None:
    owned = {key: value for key, value in node.annotated_by(NOTES_MANAGER).items() if key != hami.HANDSHAKE}
    wanted = {key: value for key, value in state.annotations.items() if not hami.is_register(key)}
    wanted |= {SUMMARY: encode(summary)} if summary else {}
    if register := _hami_register(node, state):
        wanted[hami.REGISTER] = register
    if owned == wanted or not state.facts.bus_readable:
        return None
    if register and register != node.annotations.get(hami.REGISTER) and hami.HANDSHAKE in node.annotations:
        # A handshake reply makes the scheduler read the cards again; only HAMi 2.10 notices a change by
        # itself. Reply even if the last request has been answered, as the next may be on its way to us.
        wanted[hami.HANDSHAKE] = "Reported"
    return apply(node, NOTES_MANAGER, force=True, metadata={"annotations": wanted})


def _hami_register(node: Node, state: NodeState) -> str | None:
    """The value for HAMi's register annotation, or None if the agent should not write one.

    A registration is never withdrawn, only marked unhealthy. The scheduler would keep the cards in its cache,
    and go on binding pods to whichever plugin has the resource then.
    """
    if not any(map(hami.is_register, (*node.annotations, *state.annotations))):
        return None
    key = hami.REGISTER
    ours, wanted = node.annotated_by(NOTES_MANAGER).get(key), state.annotations.get(key)
    if wanted is None:
        return ours and hami.out_of_service(ours)
    # Keep a registration that HAMi's own plugin wrote: while it has the resource, pods do get their limits.
    theirs = key in node.annotations and ours is None
    return None if theirs and wanted == hami.out_of_service(wanted) else wanted


def handshake(node: Node, state: NodeState, now: str) -> Write | None:
    """The reply to a handshake request from HAMi's scheduler, if one is due.

    Up to 2.7 the scheduler reads the cards after each reply, and gives up on a node after a minute without
    one. Later versions, which read JSON, need none. A reply costs any version two requests, and from 2.9 no
    pod is scheduled meanwhile. 2.5 and 2.6 ask again at once, so a fresh request waits for the next scan.
    """
    request = node.annotations.get(hami.HANDSHAKE, "")
    if not request.startswith(("Requesting", "Deleted")) or hami.was_just_asked(request, now):
        return None
    register = _hami_register(node, state)
    # A reply confirms the registration on the Node, so that has to be up to date first.
    if (
        not register
        or register != node.annotations.get(hami.REGISTER)
        or hami.encoding_of(register) == "json"
    ):
        return None
    return merge(node, HAMI_MANAGER, {"metadata": {"annotations": {hami.HANDSHAKE: f"Reported {now}"}}})


def shared_labels(node: Node, state: NodeState, config: Config) -> Write | None:
    return share(node, state.labels, config) if state.facts.bus_readable else None


def share(node: Node, families: Labels, config: Config) -> Write | None:
    """The write for labels under other projects' keys.

    An apply deletes the keys that it omits, so a key that is left to its real owner is sent again unchanged.
    """
    owned, force = node.owned_by(SHARED_MANAGER), False
    wanted: dict[str, str] = {}
    modes = {str(family): mode for family, mode in config.labels.families.items()}
    theirs = families_with_owners(node)
    for family, labels in families.items():
        if family != OWN_FAMILY and modes.get(family) == "on":
            wanted |= labels
            force |= any(node.labels.get(key, value) != value for key, value in labels.items())
        elif family != OWN_FAMILY and family not in theirs:
            for key, value in labels.items():
                # Any other manager's key is theirs: a different value for it would be a conflict.
                if key not in node.labels or node.managers.get(key) == frozenset({SHARED_MANAGER}):
                    wanted[key] = value
                elif key in owned:
                    wanted[key] = owned[key]
    for key, value in owned.items():
        if theirs and (home := family_of(key)) in theirs and modes.get(str(home), "auto") == "auto":
            wanted[key] = value
    if owned == wanted:
        return None
    # The resourceVersion keeps `force` from overwriting a key that someone took since we read the Node.
    guard = {"resourceVersion": node.version} if force else {}
    return apply(node, SHARED_MANAGER, force=force, metadata={"labels": wanted, **guard})


def condition(node: Node, state: NodeState, now: str, config: ClusterConfig | None = None) -> Write | None:
    """The ready and fault conditions in one apply, which also drops a fault condition of an old type."""
    wanted = [_condition(CONDITION, state.condition, holds=state.condition.done)]
    if repair := state.repair:
        wanted.append(_condition((config or ClusterConfig()).fault_condition, repair, holds=not repair.done))
    pairs = [(each, node.conditions.get(each["type"], {})) for each in wanted]
    if all(each.items() <= current.items() for each, current in pairs):
        return None
    for each, current in pairs:
        since = current.get("lastTransitionTime") if current.get("status") == each["status"] else None
        each |= {"lastHeartbeatTime": now, "lastTransitionTime": since or now}
    return apply(node, OWN_MANAGER, force=True, metadata={}, status={"conditions": wanted})


def _condition(kind: str, verdict: Verdict, *, holds: bool) -> Json:
    return {
        "type": kind,
        "status": "Unknown" if verdict.reason == "unknown" and not verdict.done else str(holds),
        "reason": _camel_case(verdict.reason),
        "message": cut_to_bytes(verdict.message, _MESSAGE_BYTES),
    }


def startup_taint(node: Node, state: NodeState, config: Config) -> Write | None:
    kept = [taint for taint in node.taints if taint["key"] != config.cluster.startup_taint]
    # An autoscaler that sees the taint gone and nothing allocatable starts another node.
    counted = all(node.allocatable.get(o.resource, "0") != "0" for o in state.offers.values() if o.healthy)
    if len(kept) == len(node.taints) or not (state.condition.done and state.drivers.done and counted):
        return None
    return taints(node, kept) if state.is_accepted or not config.check.automatic else None


def taints(node: Node, kept: list[Json]) -> Write:
    # The list can only be replaced whole, so the version guards the other taints.
    body = {"metadata": {"resourceVersion": node.version}, "spec": {"taints": kept}}
    return merge(node, "accelnode-taint", body)


def event(node: Node, change: Change, when: str) -> Write:
    verdict, finding = change.verdict, change.finding
    reason = finding.code if finding else f"{change.name.partition('.')[2]}-{verdict.state}"
    body = {
        "metadata": {"generateName": f"{node.name[:200].rstrip('.-')}-accelnode-"},
        # `kubectl describe node` finds events by the name in place of the uid, as the kubelet writes them.
        "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.name},
        "type": "Normal" if verdict.done else "Warning",
        "reason": _camel_case(reason),
        "message": cut_to_bytes(
            f"{change.name}: {verdict.message}. {verdict.remedy}".strip(), _MESSAGE_BYTES
        ),
        "source": {"component": "accelnode", "host": node.name},
        "count": 1,
        "firstTimestamp": when,
        "lastTimestamp": when,
    }
    return Write("POST", "/api/v1/namespaces/default/events", body)


def _camel_case(code: str) -> str:
    return "".join(word.capitalize() for word in code.replace("_", "-").split("-"))
