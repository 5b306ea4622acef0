"""Logs the verdicts and findings that changed in a cycle of the loop."""

from __future__ import annotations

import logging
from collections.abc import Iterable

from agent.state import Change, Finding, NodeState
from probes.evidence import Evidence

log = logging.getLogger(__name__)


def _level(change: Change) -> int:
    if change.verdict.state == "failed":
        return logging.ERROR
    if change.verdict.state == "waiting" and change.notable:
        return logging.WARNING
    on_the_way = change.verdict.because("loading", "after-driver", "no-devices", "registering", "starting")
    return logging.DEBUG if on_the_way else logging.INFO


def log_changes(before: NodeState | None, state: NodeState, changes: Iterable[Change]) -> None:
    if before is None:  # a restart changes nothing, but its log should say where things stand
        changes = [Change(name, verdict, None) for name, verdict in state.components.items()]
        if not state.vendors:
            log.info("%s; watching for one", state.condition.message)
    for change in (each for each in changes if each.finding is None):
        verdict = change.verdict
        vendor, _, component = change.name.partition(".")
        text = str(Evidence(f"{verdict.message}. {verdict.remedy}".removesuffix(". "), verdict.evidence))
        fields = {"vendor": vendor, "component": component, "state": verdict.state, "reason": verdict.reason}
        log.log(_level(change), "%s %s: %s", change.name, verdict.state, text, extra=fields)
    known: Iterable[Finding] = before.findings if before else ()
    told = {"module-not-loaded", *(verdict.reason for verdict in state.components.values())}
    for finding in state.findings:
        if finding not in known and finding.severity != "info" and finding.code not in told:
            log.warning(
                "%s: %s %s",
                finding.subject,
                finding.evidence if finding.evidence.endswith("?") else f"{finding.evidence}.",
                finding.remedy,
                extra={"reason": finding.code},
            )
