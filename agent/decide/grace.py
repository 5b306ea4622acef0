"""Holds back bad news that usually passes within seconds, from the outputs where it would do harm."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

from agent.configuration.schema import LabelsConfig
from agent.decide.labellers import partition_labels
from agent.decide.labels import setbacks
from agent.persistence.memory import BootMemory
from agent.state import Change, Labels, VendorState
from modules.verdict import Verdict, skipped
from probes.facts import HostFacts


class Grace:
    def __init__(self, config: LabelsConfig, boot: BootMemory, now: float) -> None:
        self.since: dict[str, float] = {}  # what is being held back, and since when
        self._config = config
        self._boot = boot
        self._now = now
        self._deadlines: list[float] = []

    def holds(self, name: str, seconds: float | None = None) -> bool:
        """Whether `name` has been asked about for less than `seconds`, in every decision since the first."""
        since = self._boot.setbacks.get(name, self._now)
        self._deadlines.append(since + (self._config.grace_seconds if seconds is None else seconds))
        held = self._now < self._deadlines[-1]
        if held or seconds is not None:  # otherwise the news is published, and is not asked about again
            self.since[name] = since
        return held

    def labels(
        self,
        wanted: dict[str, dict[str, str]],
        facts: HostFacts,
        vendors: Sequence[VendorState],
        reloading: Container[str] | None = None,
        certain: Container[str] = (),
    ) -> Labels:
        """A reload or a shutdown raises its flags, `reloading`, at once. No other label is lost meanwhile.

        Bad news for the keys in `certain` will not pass by itself.
        """
        published = self._boot.labels
        unknown = any(vendor.components["driver"].reason == "unknown" for vendor in vendors)
        if published and (unknown or not facts.bus_readable):
            return published
        off = {family for family, mode in self._config.families.items() if mode == "off"}
        lost = setbacks(published, wanted)
        # A partition that was destroyed does not come back by itself.
        destroyed = partition_labels(facts, published) if lost and reloading is None else ()
        for key, (family, value) in lost.items():
            if family in off or key in certain or key in destroyed:
                continue
            if self.holds(key) if reloading is None else key not in reloading:
                wanted.setdefault(family, {})[key] = value
        return {family: keys for family, keys in wanted.items() if family not in off}

    def verdicts(self, current: Mapping[str, Verdict]) -> dict[str, Verdict]:
        """As the condition and Events are to have them."""
        reported = dict(current)
        for name, before in self._boot.reported.items():
            if name not in current:
                continue
            expected = _after_restart(before, current[name]) or _not_checked_yet(name, before, current)
            if expected and self.holds(name):
                reported[name] = before
        return reported

    def deadlines(self) -> list[float]:
        return [time for time in self._deadlines if time > self._now]


def _after_restart(before: Verdict, verdict: Verdict) -> bool:
    """Sampling and registering again after a restart, ours or a neighbour's, is no news."""
    if verdict.reason == "starting":
        return before.state != "waiting"
    was_served = before.done and before.reason != "no-kubelet"
    return was_served and verdict.because("registering", "no-kubelet", "other-plugin-away")


def _not_checked_yet(name: str, before: Verdict, current: Mapping[str, Verdict]) -> bool:
    """A health that was unknown is no better for the check having begun again."""
    vendor, _, component = name.partition(".")
    check = current.get(f"{vendor}.metrics")
    was_unknown = (component, before.reason) == ("health", "unknown")
    return was_unknown and current[name].done and check is not None and check.reason == "starting"


def changes(before: Mapping[str, Verdict], after: Mapping[str, Verdict]) -> tuple[Change, ...]:
    gone = {
        name: skipped("no-cards", "its last card has left the bus")
        for name in before
        if name not in after and name.endswith(".driver")
    }
    return tuple(
        Change(name, verdict, before.get(name))
        for name, verdict in {**after, **gone}.items()
        if name not in before or _gist(name, before[name]) != _gist(name, verdict)
    )


def _gist(name: str, verdict: Verdict) -> object:
    # A second card's fault changes only the message, and is news all the same.
    return verdict.state, verdict.reason, name.endswith(".health") and verdict.message
