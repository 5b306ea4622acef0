"""How a module, a device or a component is doing, and why."""

from __future__ import annotations

from typing import Literal

from probes.document import Section

State = Literal["ready", "waiting", "failed", "skipped"]


class Verdict(Section, frozen=True):
    state: State
    reason: str  # a stable code; docs/troubleshooting.md lists them
    message: str
    remedy: str = ""
    evidence: tuple[str, ...] = ()

    @property
    def done(self) -> bool:
        """Nothing is left to wait for."""
        return self.state in ("ready", "skipped")


def ready(reason: str, message: str) -> Verdict:
    return Verdict("ready", reason, message)


def waiting(reason: str, message: str, remedy: str = "") -> Verdict:
    return Verdict("waiting", reason, message, remedy)


def failed(reason: str, message: str, remedy: str) -> Verdict:
    return Verdict("failed", reason, message, remedy)


def skipped(reason: str, message: str) -> Verdict:
    return Verdict("skipped", reason, message)
