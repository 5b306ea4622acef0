"""How a module, a device or a component is doing, and why."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from modules.reasons import Reason
from probes.document import Section

State = Literal["ready", "waiting", "failed", "skipped"]
if TYPE_CHECKING:
    StoredReason = Reason
else:  # a file may come from another release, with reasons that this one lacks
    StoredReason = str


class Verdict(Section, frozen=True):
    state: State
    reason: StoredReason
    message: str
    remedy: str = ""
    evidence: tuple[str, ...] = ()

    @property
    def done(self) -> bool:
        """Nothing is left to wait for."""
        return self.state in ("ready", "skipped")

    def because(self, *reasons: Reason) -> bool:
        """Whether it has one of these reasons. Unlike `in`, this has mypy check each of them."""
        return self.reason in reasons


def ready(reason: Reason, message: str) -> Verdict:
    return Verdict("ready", reason, message)


def waiting(reason: Reason, message: str, remedy: str = "") -> Verdict:
    return Verdict("waiting", reason, message, remedy)


def failed(reason: Reason, message: str, remedy: str) -> Verdict:
    return Verdict("failed", reason, message, remedy)


def skipped(reason: Reason, message: str) -> Verdict:
    return Verdict("skipped", reason, message)
