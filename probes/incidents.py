"""Errors that the kernel logs against a card."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import islice, pairwise
from typing import NamedTuple

from msgspec import Struct

from probes.fault_rules import LogEvent
from probes.fault_table import Rule, rule_for
from probes.kernel_log import Record
from probes.pci import PciAddress
from probes.profile import Profile

_LINE_CHARACTERS = 300
_LONGER_THAN_A_NAME = 16  # of a process
_OF_A_PROCESS = re.compile(r".{0,15}\[[0-9]")  # "name[pid]: segfault at"
_CUT_EARLY = re.compile(r"(.{1,15})(?=\1)")
_DEVICE = r"\S+ (?P<address>[0-9a-f]+:[0-9a-f:.]{7})(?::pcie[0-9]+)?: "
_SEVERITY = "PCIe Bus Error: severity="
PCIE_EVENTS = (
    LogEvent(
        "aer",
        _DEVICE + "(?:AER: )?",
        {
            "corrected": _SEVERITY + "Correct",  # Linux 6.8 changed "Corrected" to "Correctable"
            "nonfatal": _SEVERITY + r"Uncorrect\w+ \(Non-Fatal\)",
            "fatal": _SEVERITY + r"Uncorrect\w+ \(Fatal\)",
            "uncorrected": "aer_uncor_severity:",  # as the machine's firmware passes it on
            "unhandled": r"[Cc]an't recover \(|device has no AER-aware driver",
            "recovered": "[Dd]evice recovery successful",
            "recovery-failed": "[Dd]evice recovery failed",
        },
    ),
    LogEvent(
        "pcie",
        _DEVICE,
        {
            "contained": "DPC:? containment event",
            "inaccessible": r"not ready .*; giving up|.* change power state from .* inaccessible",
        },
    ),
)
_parse_address = lru_cache(maxsize=256)(PciAddress.parse)  # a storm names the same few


class Minor(NamedTuple):
    """A card, as a driver names it that does not give its address."""

    vendor: str | None
    number: int

    def __str__(self) -> str:
        return f"{self.vendor}/{self.number}"


class Incident(Struct, frozen=True):
    address: PciAddress | Minor  # of a card, of another of its functions, or of a bridge above some
    code: str
    at: float  # of the last line
    line: str  # the first
    count: int = 1
    vendor: str | None = None  # whose driver logged it; None for the PCI core

    @property
    def rule(self) -> Rule:
        return rule_for(self.vendor, self.code, self.line)


class _Event:
    def __init__(self, vendor: str | None, event: LogEvent) -> None:
        self.start = re.compile(event.pattern)
        self._vendor, self._code = vendor, event.code
        self._kinds = {kind: re.compile(pattern) for kind, pattern in event.kinds.items()}

    def card(self, found: re.Match[str]) -> PciAddress | Minor | None:
        groups = found.groupdict()
        if (minor := groups.get("minor") or "").isdecimal() and len(minor) < 10:
            return Minor(self._vendor, int(minor))
        return _parse_address(groups.get("address") or "")

    def incident(self, found: re.Match[str], end: int, at: float) -> Incident | None:
        text, code = found.string, self._code
        if self._kinds:
            kind = next((name for name, rest in self._kinds.items() if rest.match(text, found.end())), None)
            if kind is None:
                return None
            code += f"-{kind}"
        if (card := self.card(found)) is None:
            return None
        line, number = text[found.start() : end][:_LINE_CHARACTERS], found.groupdict().get("number")
        return Incident(card, f"{code}-{number}" if number else code, at, line, vendor=self._vendor)


class IncidentMatcher:
    def __init__(self, profiles: Iterable[Profile]) -> None:
        self._pcie = [_Event(None, event) for event in PCIE_EVENTS]
        drivers = ([_Event(each.name, event) for event in each.health.events] for each in profiles)
        self._starts = [(event, events) for events in drivers for event in events]

    def match(self, record: Record) -> Incident | None:
        return next(iter(self.incidents(record)), None)

    def incidents(self, record: Record) -> list[Incident]:
        """More than one where a driver's lines have run together.

        The kernel also logs text that any process chooses, so a line must start as that driver's do.
        """
        text = record.text
        for event in self._pcie:
            if (found := event.start.match(text)) and (one := event.incident(found, len(text), record.at)):
                return [one]
        # A line that was cut before its address ended shows itself by the start that comes again.
        again = text.find(text[:_LONGER_THAN_A_NAME], 1)
        if again < 0 and (stump := _CUT_EARLY.match(text)):
            again = stump.end()
        starts = (0, again) if again > 0 and not _OF_A_PROCESS.match(text) else (0,)
        for start in starts:
            for event, events in self._starts:
                if not (found := event.start.match(text, start)):
                    continue
                alone = not any(each.start.search(text, start + 1) for each in events)
                if alone and (one := event.incident(found, len(text), record.at)):
                    return [one]
                if event.card(found):
                    return _all_in(record, events)
        return []


def _all_in(record: Record, events: list[_Event]) -> list[Incident]:
    found: dict[int, list[tuple[_Event, re.Match[str]]]] = {}
    for event in events:
        for each in event.start.finditer(record.text):
            found.setdefault(each.start(), []).append((event, each))
    incidents: list[Incident] = []
    for start, end in pairwise((*sorted(found), len(record.text))):
        candidates = (event.incident(each, end, record.at) for event, each in found[start])
        incidents += islice(filter(None, candidates), 1)
    return incidents
