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
_DEVICE = r"[\w.-]+ (?P<address>[0-9a-f]{4,}:[0-9a-f:.]{7})(?::pcie[0-9]+)?: "
_END_OF_A_DEVICE = re.compile(r"\.[0-7](?::pcie[0-9]+)?: ")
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
            "inaccessible": r"not ready .*; giving up|(?:Unable to|can't) change power state .* inaccessible",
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
        self.vendor, self._code = vendor, event.code
        self._kinds = {kind: re.compile(pattern) for kind, pattern in event.kinds.items()}

    def card(self, found: re.Match[str]) -> PciAddress | Minor | None:
        groups = found.groupdict()
        if (minor := groups.get("minor") or "").isdecimal() and len(minor) < 10:
            return Minor(self.vendor, int(minor))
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
        return Incident(card, f"{code}-{number}" if number else code, at, line, vendor=self.vendor)


class IncidentMatcher:
    def __init__(self, profiles: Iterable[Profile]) -> None:
        self._events = [_Event(None, event) for event in PCIE_EVENTS]
        self._events += [_Event(each.name, event) for each in profiles for event in each.health.events]
        self._drivers_starts = [event.start for event in self._events if event.vendor]

    def match(self, record: Record) -> Incident | None:
        return next(iter(self.incidents(record)), None)

    def incidents(self, record: Record) -> list[Incident]:
        """More than one where lines have run together.

        The kernel also logs text that any process chooses, so a record must start as a known line does.
        """
        text = record.text
        # A line that was cut before its address ended shows itself by the start that comes again.
        again = text.find(text[:_LONGER_THAN_A_NAME], 1)
        if again < 0 and (stump := _CUT_EARLY.match(text)):
            again = stump.end()
        for start in (0, again) if again > 0 and not _OF_A_PROCESS.match(text) else (0,):
            for event in self._events:
                if not (found := event.start.match(text, start)):
                    continue
                one = event.incident(found, len(text), record.at)
                if one and self._is_alone(found):
                    return [one]
                # Every device's line starts as the PCI core's do, so that start alone says nothing.
                if one or (event.vendor and event.card(found)):
                    return self._all_in(record)
        return []

    def _is_alone(self, found: re.Match[str]) -> bool:
        text, start = found.string, found.start()
        another = any(pattern.search(text, start + 1) for pattern in self._drivers_starts)
        return not (another or _END_OF_A_DEVICE.search(text, found.end()))

    def _all_in(self, record: Record) -> list[Incident]:
        text = record.text
        found: dict[int, list[tuple[_Event, re.Match[str]]]] = {}
        for event in self._events:
            for each in event.start.finditer(text):
                if event.vendor or event.incident(each, len(text), record.at):
                    found.setdefault(each.start(), []).append((event, each))
        incidents: list[Incident] = []
        for start, end in pairwise((*sorted(found), len(text))):
            candidates = (event.incident(each, end, record.at) for event, each in found[start])
            incidents += islice(filter(None, candidates), 1)
        return incidents
