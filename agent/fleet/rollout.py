"""How far a rollout is, from the Nodes' annotations and the Leases."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Literal, get_args

from agent.fleet import leases
from agent.fleet.keys import RELOAD, RELOAD_STATUS
from agent.fleet.nodes import Node
from probes.document import Section

# In display order. `asked`: no agent has picked the request up. `ended`: the outcome is unknown.
State = Literal["failed", "refused", "running", "asked", "waiting", "ended", "done"]
NOT_BEGUN = ("asked", "waiting")
UNFINISHED = ("running", *NOT_BEGUN)
# By the first word of the status annotation. "turn" is the step in which a node waits for a Lease.
_OUTCOMES: Mapping[str, State] = {"failed": "failed", "refused": "refused", "done": "done", "turn": "waiting"}


class Progress(Section, frozen=True):
    name: str
    vendor: str
    state: State
    detail: str
    driver: str | None


class Stop(Section, frozen=True):
    node: str
    why: str
    lease: str | None = None  # the Lease's name; this and `namespace` are None if Leases are unreadable
    namespace: str | None = None


def progress_of(nodes: Iterable[Node], vendor: str | None) -> list[Progress]:
    found = (
        _progress(node, name) for node in nodes for name in _vendors_named(node) if vendor in (None, name)
    )
    return sorted(filter(None, found), key=lambda each: (get_args(State).index(each.state), each.name))


def _vendors_named(node: Node) -> set[str]:
    named = {key.partition(".io/")[2].partition(".")[2] for key in node.annotations}
    return {vendor for vendor in named if node.has_cards_of(vendor)}


def _progress(node: Node, vendor: str) -> Progress | None:
    asked = " ".join(node.annotations.get(RELOAD + vendor, "").split())
    status = node.annotations.get(RELOAD_STATUS + vendor, "")
    is_answer = bool(asked) and status.startswith(f"{asked}: ")
    rest = status[len(asked) + 2 :] if is_answer else status.partition(": ")[2]
    word, _, detail = rest.partition(": ")
    state = _OUTCOMES.get(word, "running") if word else None
    if state == "running":  # including a reload cancelled too late, or started on the node itself
        detail = rest
    elif not asked:
        return None
    elif not (is_answer and state):
        state, detail = _unanswered(node, vendor, asked)
    assert state
    return Progress(node.name, vendor, state, detail, node.driver(vendor))


def _unanswered(node: Node, vendor: str, token: str) -> tuple[State, str]:
    known = node.summary and node.summary.vendor(vendor)
    if known and known.token == token:
        return "ended", "its outcome is gone, as after a reboot"
    if known and known.held:
        return "asked", "its driver is on hold"
    return "asked", objection(node) or node.away or "its agent has not answered yet"


def objection(node: Node) -> str | None:
    ignores = node.summary is not None and node.summary.lease_namespace is None
    return "it takes no requests, as maintenance.remoteReloads is false" if ignores else None


def stops(
    progress: Sequence[Progress], held: Sequence[leases.Lease] | None, now: datetime, *, just_asked: bool
) -> Iterator[Stop]:
    """The nodes that stop the rollout. If `held` is None, every failed node is assumed to hold a Lease."""
    if held is None:
        yield from (Stop(each.name, f"failed ({each.detail})") for each in progress if each.state == "failed")
        return
    states = {each.name: each.state for each in progress if each.state in UNFINISHED}
    for lease in held:
        node, metadata = leases.holder(lease), lease["metadata"]
        # A node retries under its own Lease, which stays marked as failed until the retry succeeds.
        state, is_renewed = states.get(node), not leases.has_expired(lease, now)
        is_retry = leases.failure_of(lease) and state and (just_asked or (state != "asked" and is_renewed))
        if (why := leases.trouble(lease, now)) and not is_retry:
            yield Stop(node, why, metadata["name"], metadata["namespace"])
