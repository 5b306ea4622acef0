"""Types for a card's partition layout, shared by the agent, its worker and a vendor's folder.

A vendor that can be partitioned has three modules: `mig_config` knows the layouts' names, `mig_placement`
whether one fits, and `mig_driver`, which runs only in a worker, reads and changes a card.
"""

from __future__ import annotations

from typing import Literal

from probes.document import Section


class LayoutError(Exception):
    """The layout is impossible on these cards, so retrying does not help."""


class Layout(Section, frozen=True):
    """How one card is partitioned."""

    enabled: bool = False
    devices: dict[str, int] = {}  # by profile, such as 1g.10gb

    def __str__(self) -> str:
        devices = ", ".join(f"{count} x {name}" for name, count in sorted(self.devices.items()))
        return devices or ("MIG on, no instance" if self.enabled else "MIG off")


class InstanceProfile(Section, frozen=True):
    """A kind of GPU instance that a card can have."""

    name: str
    slices: int  # of the card's compute
    most: int  # the maximum number of instances
    size: int  # in slices of the card's memory
    starts: tuple[int, ...]  # the memory slices at which one may begin


class Survey(Section, frozen=True):
    """What the driver says of one card."""

    layout: Layout | None = None  # None: it cannot be partitioned
    profiles: tuple[InstanceProfile, ...] = ()
    mode_pending: bool = False  # a reset or a reboot will switch MIG on or off
    empty_instances: int = 0  # they take room, and no pod can use them

    def holds(self, wanted: Layout) -> bool:
        return (self.layout or Layout()) == wanted and not (self.mode_pending or self.empty_instances)

    def __str__(self) -> str:
        if self.layout is None:
            return "no MIG"
        empty = f", {self.empty_instances} empty" * bool(self.empty_instances)
        pending = f" ({'off' if self.layout.enabled else 'on'} after a reboot)" * self.mode_pending
        return f"{self.layout}{empty}{pending}"


class Answer(Section, frozen=True):
    """A worker's reply about one card."""

    survey: Survey | None = None  # after any change
    trouble: Literal["in-use", "needs-reboot", "error"] | None = None
    message: str = ""


class SurveyedCard(Section, frozen=True):
    address: str
    index: int  # among the vendor's cards that have its driver, in the order of the bus
    modalias: str
    survey: Survey
