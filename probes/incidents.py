"""Errors that the kernel logs against a card."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cached_property, lru_cache
from itertools import islice, pairwise
from typing import NamedTuple

from msgspec import Struct

from probes.fault_rules import LogEvent
from probes.fault_table import Rule, rule_for
from probes.kernel_log import Record
from probes.pci import PciAddress
from probes.profile import Profile

_LINE_CHARACTERS = 300
_LONGER_THAN_A_NAME = 16  # the kernel cuts a process's name to 15 characters
_OF_A_PROCESS = re.compile(r".{0,15}\[[0-9]")  # "name[pid]: segfault at"
_CUT_EARLY = re.compile(r"(.{1,15})(?=\1)")
_DEVICE = r"[\w.-]+ (?P<address>[0-9a-f]{4,}:[0-9a-f:.]{7})(?::pcie[0-9]+)?: "
_END_OF_A_DEVICE = re.compile(r"\.[0-7](?::pcie[0-9]+)?: ")
# These three parse a regular expression, for `leading_text`. A token is an escape, a set or one character.
_TOKEN = re.compile(r"(?s)\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.")
_FLAGS_OR_COMMENT = re.compile(r"\(\?[-aiLmsux#]")
_PLAIN_START = re.compile(r"(?:(?:[-\w :,=/]|\\[][().])(?![*?{]))+")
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
_parse_address = lru_cache(maxsize=256)(PciAddress.parse)  # a burst of errors names the same few addresses


class Minor(NamedTuple):
    """Identifies a card in the log of a driver that prints no PCI address."""

    vendor: str | None
    number: int

    def __str__(self) -> str:
        return f"{self.vendor}/{self.number}"


class Incident(Struct, frozen=True):
    address: PciAddress | Minor  # of a card, of another of its functions, or of a bridge above some
    code: str
    at: float  # the time of the last line
    line: str  # the first line
    count: int = 1
    vendor: str | None = None  # whose driver logged it; None for the PCI core
    standalone: bool = False  # the profile ignores the rules in the vendor folder of the same name

    @property
    def rule(self) -> Rule:
        return rule_for(None if self.standalone else self.vendor, self.code, self.line)


def leading_text(pattern: str) -> str:
    """The literal prefix of every match of a regular expression, found without compiling it. May be empty."""
    depth = 0
    for token in _TOKEN.findall(pattern):
        depth += (token == "(") - (token == ")")
        if token == "|" and depth == 0:
            return ""
    if _FLAGS_OR_COMMENT.search(pattern):
        return ""
    start = _PLAIN_START.match(pattern)
    return start[0].replace("\\", "") if start else ""


class _Event:
    """Matches one log event. Patterns are compiled on first use, so never for an absent vendor."""

    def __init__(self, profile: Profile | None, event: LogEvent) -> None:
        self.vendor, self._code = profile.name if profile else None, event.code
        self.words = leading_text(event.pattern) if profile else ""
        self._standalone = profile is not None and profile.standalone
        self._event = event

    @cached_property
    def start(self) -> re.Pattern[str]:
        return re.compile(self._event.pattern)

    @cached_property
    def _kinds(self) -> dict[str, re.Pattern[str]]:
        return {kind: re.compile(pattern) for kind, pattern in self._event.kinds.items()}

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
        code = f"{code}-{number}" if number else code
        return Incident(card, code, at, line, vendor=self.vendor, standalone=self._standalone)


class IncidentMatcher:
    def __init__(self, profiles: Iterable[Profile]) -> None:
        self._events = [_Event(None, event) for event in PCIE_EVENTS]
        self._events += [_Event(each, event) for each in profiles for event in each.health.events]
        self._by_initial = {
            initial: [event for event in self._events if event.words[:1] in ("", initial)]
            for initial in {event.words[:1] for event in self._events}
        }
        self._drivers = [event for event in self._events if event.vendor]
        self._drivers_words = {event.words for event in self._drivers}

    def match(self, record: Record) -> Incident | None:
        return next(iter(self.incidents(record)), None)

    def incidents(self, record: Record) -> list[Incident]:
        """The incidents in a record: more than one if several lines have run together.

        The kernel also logs text that any process chooses, so a record must start as a known line does.
        """
        text = record.text
        # A line cut off before the end of its address is recognised by its start appearing a second time.
        again = text.find(text[:_LONGER_THAN_A_NAME], 1)
        if again < 0 and (stump := _CUT_EARLY.match(text)):
            again = stump.end()
        for start in (0, again) if again > 0 and not _OF_A_PROCESS.match(text) else (0,):
            for event in self._by_initial.get(text[start : start + 1]) or self._by_initial[""]:
                if not (found := text.startswith(event.words, start) and event.start.match(text, start)):
                    continue
                one = event.incident(found, len(text), record.at)
                if one and self._is_alone(found):
                    return [one]
                # Any device's line starts like the PCI core's, so that start alone is not an incident.
                if one or (event.vendor and event.card(found)):
                    return self._all_in(record)
        return []

    def _is_alone(self, found: re.Match[str]) -> bool:
        text, start = found.string, found.start()
        rest = text[start + 1 :]
        another = any(map(rest.__contains__, self._drivers_words)) and any(
            event.words in rest and event.start.search(text, start + 1) for event in self._drivers
        )
        return not (another or _END_OF_A_DEVICE.search(text, found.end()))

    def _all_in(self, record: Record) -> list[Incident]:
        text = record.text
        found: dict[int, list[tuple[_Event, re.Match[str]]]] = {}
        for event in (each for each in self._events if each.words in text):
            for each in event.start.finditer(text):
                if event.vendor or event.incident(each, len(text), record.at):
                    found.setdefault(each.start(), []).append((event, each))
        incidents: list[Incident] = []
        for start, end in pairwise((*sorted(found), len(text))):
            candidates = (event.incident(each, end, record.at) for event, each in found[start])
            incidents += islice(filter(None, candidates), 1)
        return incidents
