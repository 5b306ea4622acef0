"""Which findings are new, and so are worth an Event."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from agent.state import Change, Finding, NodeState
from modules.reasons import as_reason
from modules.verdict import failed

_MEMORY_SECONDS = 60.0  # a finding that returns within this time gets no new Event


def announce(
    state: NodeState, changes: Sequence[Change], before: Mapping[str, float | None], now: float
) -> tuple[list[Change], dict[str, float | None]]:
    """Returns the changes for new findings, and the value of `before` for the next call.

    `before` maps each announced finding to the time at which it ended, or to None while it lasts.
    """
    verdicts = (*state.components.values(), *(d.verdict for v in state.vendors for d in v.devices))
    in_progress = {"module-not-loaded", *(each.reason for each in verdicts if each.state == "waiting")}
    current = {_key(each): each for each in state.findings if each.severity != "info"}
    ended = {key: now if at is None else at for key, at in before.items() if key not in current}
    announced: dict[str, float | None] = {key: at for key, at in ended.items() if now < at + _MEMORY_SECONDS}
    new = []
    for key, finding in current.items():
        is_known = key in before and now < (before[key] or now) + _MEMORY_SECONDS
        if is_known or finding.code not in in_progress:
            announced[key] = None
            if not is_known and not any(_already_reports(change, finding) for change in changes):
                verdict = failed(as_reason(finding.code), finding.evidence, finding.remedy)
                new.append(Change(finding.subject, verdict, None, finding))
    return new, announced


def _key(finding: Finding) -> str:
    return " ".join(filter(None, (finding.severity, finding.code, finding.subject, finding.fault)))


def _already_reports(change: Change, finding: Finding) -> bool:
    """Whether the Event for this component's change already reports the finding."""
    said = change.verdict
    return change.notable and said.reason == finding.code and (finding.device or "") in said.message
