"""Delays reporting brief problems in labels, the condition and Events, where flapping would do harm."""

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
        """Whether to keep delaying the problem `name`: true for `seconds`, by default the grace period.

        The timer starts at the first call, and resets after any decision that makes no call for `name`.
        """
        since = self._boot.setbacks.get(name, self._now)
        self._deadlines.append(since + (self._config.grace_seconds if seconds is None else seconds))
        held = self._now < self._deadlines[-1]
        if held or seconds is not None:  # otherwise the change is published now, and its timer can go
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
        """The labels to publish. A label that disappears or worsens keeps its value for the grace period.

        Keys in `certain` change at once, since their problem will not pass by itself. In a reload or a
        shutdown the wait flags in `reloading` rise at once, and no other label is lost until it ends.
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
        """The verdicts for the condition and Events, keeping the old ones through a brief restart."""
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
    """Whether the verdict only reflects a restart of the agent, the kubelet or another plugin."""
    if verdict.reason == "starting":
        return before.state != "waiting"
    was_served = before.done and before.reason != "no-kubelet"
    return was_served and verdict.because("registering", "no-kubelet", "other-plugin-away")


def _not_checked_yet(name: str, before: Verdict, current: Mapping[str, Verdict]) -> bool:
    """Whether an unknown health looks fine only because sampling has restarted and has no result yet."""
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
    # A second card's fault changes only the health message, and must still count as a change.
    return verdict.state, verdict.reason, name.endswith(".health") and verdict.message
