"""Decides whether to drain or resume this node in Slurm. No I/O.

The agent replaces or clears only a drain reason that starts with `PREFIX`.
"""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

from agent.fleet.summary import NodeHealth, rank
from agent.reporting.documents import Json
from probes.text import safe_name
from probes.utf8 import cut_to_bytes

PREFIX = "accelnode: "
_REASON_BYTES = 200  # Slurm's database keeps 255, and Slurm may add to it
_REBOOTING = frozenset(("REBOOT_REQUESTED", "REBOOT_ISSUED"))
_NOT_LOADED = ("loading", "settling", "snapshot", "nodes-missing")
_DOWN = frozenset(("DOWN", "FAIL"))
_WITH_REASON = _REBOOTING | _DOWN | {"DRAIN", "MAINTENANCE", "INVALID_REG"}


class SlurmNode(NamedTuple):
    flags: frozenset[str]  # the base state, such as IDLE, and its flags
    reason: str

    @classmethod
    def parse(cls, text: str) -> SlurmNode | None:
        """Parses `scontrol show node`. `sinfo` would hide some drains, and any node outside a partition."""
        state = re.search(r"(?m)^ *State=([A-Z_+]+)", text)
        reason = re.search(r"(?m)^ *Reason=(.*?)(?: \[[^\[\]\n]*@[^\[\]\n]*\])?$", text)
        return cls(frozenset(state[1].split("+")), reason[1].strip() if reason else "") if state else None


class Verdict(NamedTuple):
    faulted: bool | None  # None: not known
    why: str


class Step(NamedTuple):
    action: Literal["drain", "resume", "undrain", "none"]
    message: str
    reason: str = ""


def judge(status: Json, drain_on: NodeHealth, *, has_agent: bool) -> Verdict:
    """Whether the status shows a fault.

    With none, the answer is unknown while a driver is on hold, or a driver, fabric or health component waits.
    """
    health, parts = status.get("health"), [(v["name"], v["components"]) for v in status["vendors"]]
    if health and rank(health) <= rank(drain_on):
        first, *more = status.get("troubles") or [
            {"code": health, "subject": "", "message": "see its doctor"}
        ]
        subject = "" if first["subject"] in first["message"] else f"{first['subject']}: "
        return Verdict(
            True, f"{first['code']}: {subject}{first['message']}" + f" (+{len(more)})" * bool(more)
        )
    for vendor, components in parts:
        for name in ("driver", "fabric", "health"):
            if (part := components.get(name)) and part["state"] == "waiting":
                # Without an agent nothing will load the driver, so waiting for it is a fault.
                unloaded = not has_agent and name == "driver" and part["reason"] in _NOT_LOADED
                message = "its driver is not set up; run `accelnode load`" if unloaded else part["message"]
                return Verdict(True if unloaded else None, f"{vendor}: {message}")
    if holds := status.get("holds"):
        return Verdict(None, f"{holds[0]['vendor']} is on hold")
    return Verdict(False, f"its health is {health}") if health else Verdict(None, "it has no verdict yet")


def next_step(node: SlurmNode, verdict: Verdict) -> Step:
    ours, drained = node.reason.startswith(PREFIX), "DRAIN" in node.flags
    if verdict.faulted is None:
        return Step("none", f"is left as it is: {verdict.why}")
    if not ours and node.flags & _WITH_REASON and (node.reason or drained):
        fault = f"; it also has a fault, {verdict.why}" if verdict.faulted else ""
        return Step("none", f"has another's reason, which stays: {safe_name(node.reason)}{fault}")
    if verdict.faulted:
        # Slurm strips a quote at either end, and adds to a reason after " : ".
        reason = cut_to_bytes(PREFIX + safe_name(verdict.why).replace('"', "'"), _REASON_BYTES).strip()
        if drained and node.reason.startswith(reason):
            return Step("none", f"stays drained: {verdict.why}")
        return Step("drain", f"is drained: {verdict.why}", reason)
    if not (ours and drained):
        return Step("none", f"needs no drain: {verdict.why}")
    if node.flags & {*_REBOOTING, "INVALID_REG"}:  # resuming would cancel the reboot
        return Step("none", "stays drained until it has rebooted and registered")
    if node.flags & _DOWN:  # the agent never sets these, so it must not clear them
        return Step("undrain", "is no longer drained, but Slurm has it down")
    return Step("resume", f"is resumed: {verdict.why}")
