"""A Node as the fleet views read it, and what is wrong with it in one line."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import msgspec
from msgspec import Struct

from agent.fleet import summary as summaries
from agent.fleet.keys import DOMAIN, HEALTH, NODE_GROUP, READY_CONDITION, SUMMARY
from agent.fleet.summary import Summary
from probes.document import Section

_INSTANCE_TYPE = "node.kubernetes.io/instance-type"
_KUBELET_LAG = 60.0
_NO_AGENT = "no agent has published anything here"
# Sort keys for listing nodes, the most urgent first.
_FAILED, _DEGRADED, _IN_DOUBT, _WITH_WARNINGS, _HEALTHY, _WITHOUT_CARDS, _WITHOUT_AGENT = range(7)


class _Metadata(Section, frozen=True):
    name: str
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class _Condition(Section, frozen=True):
    type: str
    status: str = "Unknown"
    message: str = ""
    last_transition_time: datetime | None = None


class _Status(Section, frozen=True):
    conditions: tuple[_Condition, ...] = ()
    allocatable: dict[str, str] = {}


class _Spec(Section, frozen=True):
    unschedulable: bool = False


class NodeObject(Section, frozen=True):
    """The fields of a Node that are used. The decoder skips the rest, such as images and managed fields."""

    metadata: _Metadata
    spec: _Spec = _Spec()
    status: _Status = _Status()


class Node(Struct, frozen=True):
    name: str
    labels: Mapping[str, str]  # only accelnode.io/*
    annotations: Mapping[str, str]  # only accelnode.io/*, without the summary
    instance_type: str | None
    cordoned: bool
    summary: Summary | None
    unread: str | None  # why there is no summary
    away: str | None  # why what the agent has published may be out of date
    not_ready: str | None  # the message of AcceleratorsReady, unless that is True

    @classmethod
    def read(cls, node: NodeObject, now: datetime) -> Node:
        metadata = node.metadata
        labels = {key: value for key, value in metadata.labels.items() if key.startswith(DOMAIN)}
        annotations = {key: value for key, value in metadata.annotations.items() if key.startswith(DOMAIN)}
        summary, unread = _read_summary(annotations.pop(SUMMARY, None), labels)
        conditions = {each.type: each for each in node.status.conditions}
        ours = conditions.get(READY_CONDITION)
        not_ready = (ours.message or "no reason given") if ours and ours.status != "True" else None
        away = None
        if "Ready" in conditions and conditions["Ready"].status != "True":
            away = "the Node is not Ready, so its agent may be down"
        elif (
            summary
            and _is_long_true(ours, now)
            and (lost := _lost_resource(summary, node.status.allocatable))
        ):
            away = f"the kubelet has no usable {lost}, so its agent may be down"
        kind, cordoned = metadata.labels.get(_INSTANCE_TYPE), node.spec.unschedulable
        return cls(metadata.name, labels, annotations, kind, cordoned, summary, unread, away, not_ready)

    @property
    def health(self) -> str | None:
        return self.labels.get(HEALTH)

    @property
    def has_agent(self) -> bool:
        return self.unread != _NO_AGENT

    def has_cards_of(self, vendor: str) -> bool:
        return self.labels.get(f"{DOMAIN}{vendor}.present") == "true"

    def driver(self, vendor: str) -> str | None:
        known = self.summary and self.summary.vendor(vendor)
        return known.driver if known else self.labels.get(f"{DOMAIN}{vendor}.driver-version")

    @property
    def models(self) -> dict[str, int]:
        """Counts by model of the accelerators, or else the NICs. From the labels if there is no summary."""
        if self.summary:
            by_role: dict[str, Counter[str]] = defaultdict(Counter)
            for vendor in self.summary.vendors:
                for cards in vendor.cards:
                    by_role[cards.role][cards.model] += cards.count
            return dict(by_role["accelerator"] or by_role["nic"])
        prefixes = (key.removesuffix("model") for key in self.labels if key.endswith(".model"))
        counts = {self.labels[f"{prefix}model"]: self.labels.get(f"{prefix}count", "") for prefix in prefixes}
        return {model: int(count) for model, count in counts.items() if count.isascii() and count.isdigit()}

    @property
    def reason(self) -> str | None:
        if not self.has_agent:
            return _NO_AGENT
        findings = self.summary.findings if self.summary else ()
        first = next((f"{each.code}: {_about(each.subject, each.message)}" for each in findings), None)
        if first and len(findings) > 1:
            first += f" (and {len(findings) - 1} more)"
        if self.not_ready and not (findings and findings[0].health != "ok"):
            first = f"not ready: {self.not_ready}"
        if self.health is None and not (first or self.unread):
            first = "its agent has no verdict yet"
        return "; ".join(filter(None, (self.away, first, self.unread))) or None

    @property
    def urgency(self) -> int:
        if not self.has_agent:
            return _WITHOUT_AGENT
        if self.health in ("failed", "degraded"):
            return _FAILED if self.health == "failed" else _DEGRADED
        if self.health != "ok" or self.away or self.not_ready or self.summary is None:
            return _IN_DOUBT
        return (
            _WITH_WARNINGS if self.summary.findings else _HEALTHY if self.summary.vendors else _WITHOUT_CARDS
        )

    @property
    def gpudirect_basis(self) -> str | None:
        """Whether GPUDirect is "proven" by a test or only "inferred". None if the label claims no route."""
        if self.labels.get(f"{DOMAIN}gpudirect") in (None, "none"):
            return None
        vendors = [each for each in (self.summary.vendors if self.summary else ()) if each.gpudirect]
        return "proven" if vendors and all(each.proven for each in vendors) else "inferred"

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "health": self.health,
            "reason": self.reason,
            "nodeGroup": self.labels.get(NODE_GROUP),
            "cordoned": self.cordoned,
            "gpudirect": self.labels.get(f"{DOMAIN}gpudirect"),
            "gpudirectBasis": self.gpudirect_basis,
            "models": self.models,
            "summary": msgspec.to_builtins(self.summary),
        }


def _read_summary(text: str | None, labels: Mapping[str, str]) -> tuple[Summary | None, str | None]:
    if text is not None:
        try:
            return summaries.decode(text), None
        except ValueError as error:
            return None, f"its summary {error}"
    if HEALTH in labels:
        return None, "it has no summary, as when NFD publishes for its agent"
    if f"{DOMAIN}wait" in labels:
        return None, "its agent is of an earlier release, which publishes no health"
    return None, _NO_AGENT


def _is_long_true(condition: _Condition | None, now: datetime) -> bool:
    """Whether the condition has been True long enough for the kubelet to have reported the devices."""
    if condition is None or condition.status != "True":
        return False
    since = condition.last_transition_time
    return since is None or now.timestamp() - since.timestamp() > _KUBELET_LAG


def _lost_resource(summary: Summary, allocatable: Mapping[str, str]) -> str | None:
    """A resource that the agent offers but that has 0 allocatable.

    That suggests a dead agent: the kubelet marks all of a plugin's devices unhealthy when its socket closes.
    """
    resources = (name for vendor in summary.vendors for name in vendor.resources)
    return next((name for name in resources if allocatable.get(name) == "0"), None)


def _about(subject: str, message: str) -> str:
    return message if subject in message else f"{subject}: {message}"
