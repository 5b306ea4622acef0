"""Readings of one device, from each kind of source, under neutral names and in base units.

A reading that cannot be had is left out. The library readers run in a worker process, which is why
this package imports little.
"""

from __future__ import annotations

from dataclasses import dataclass, field

MIB = 1 << 20
WHOLE = "whole"  # the trait `partitions` of a card that has none; otherwise it lists `name,shape,uuid`
NOT_LISTED = "not-listed"  # the fault of a card that the driver has taken and its library does not know
# Readings that each instance has for itself. The whole card's value is never substituted for them.
DIVIDED = frozenset(
    {
        *(f"memory_{part}" for part in ("total", "used", "free", "reserved")),
        *(f"{engine}_activity" for engine in ("compute", "tensor", "memory")),
    }
)


@dataclass
class Instance:
    """A part of a card with memory and counters of its own, such as a MIG GPU instance."""

    number: int
    shape: str  # such as 1g.10gb
    ids: list[str] = field(default_factory=list)  # of the partitions within it, which pods are given
    values: dict[str, float] = field(default_factory=dict)


@dataclass
class Readings:
    values: dict[str, float] = field(default_factory=dict)  # agent/metrics/readings.py names them
    traits: dict[str, str] = field(default_factory=dict)  # what does not change: product, serial...
    faults: dict[str, str] = field(default_factory=dict)  # the vendor's own check: code -> what it said
    ports: dict[str, dict[str, float]] = field(default_factory=dict)  # RDMA counters, by port
    errors: int = 0  # calls that failed, and files that were there and could not be read
    failures: dict[str, str] = field(default_factory=dict)  # a call that failed -> what it answered
    checked: bool = True  # False: a call failed on which its health depends, so that is unknown
    instances: list[Instance] = field(default_factory=list)

    @property
    def is_all_clear(self) -> bool:
        """Whether the source reached this card, checked its health and found no fault."""
        return self.checked and "index" in self.traits and not self.faults

    def note_failure(self, call: str, answer: str, *, health: bool) -> None:
        """Records a failed call. Not for an unsupported one. Set `health` if it could have shown a fault."""
        self.errors += call not in self.failures
        self.failures.setdefault(call, answer)
        self.checked &= not health


def unchecked(call: str, answer: str) -> Readings:
    """The readings of a card whose source gave no answer."""
    return Readings(errors=1, failures={call: answer}, checked=False)
