"""What each fault calls for: the vendor's `faults.csv`, then the one for every card. See docs/health.md."""

from __future__ import annotations

import csv
import os
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import msgspec
from msgspec import Struct

from probes.document import DocumentError, compiled
from probes.fault_rules import FaultSeverity
from probes.text_files import MAX_BYTES, check_size, read_bounded, text_of
from probes.vendors import files_named

if TYPE_CHECKING:
    from probes.profile import Profile

Action = Literal[
    "forget",
    "ignore",
    "restart-app",
    "below-par",
    "warn",
    "wait",
    "report",
    "reset",
    "needs-reset",
    "reboot",
    "inspect",
]
# From the mildest to the gravest.
SEVERITIES: Mapping[Action, FaultSeverity] = {
    "forget": "count",  # a recovery message, which is not even counted
    "ignore": "count",
    "restart-app": "count",
    "below-par": "observe",  # reported as a finding named after the code
    "warn": "observe",
    "wait": "transient",
    "report": "transient",  # worth reporting to the vendor
    "reset": "fatal",
    "needs-reset": "fatal",  # reported by the driver, and withdrawn by it after the reset
    "reboot": "fatal",
    "inspect": "fatal",
}
RESETS = ("reset", "needs-reset")
_COMMON = os.path.join(os.path.dirname(__file__), "faults.csv")


class Rule(Struct, frozen=True):
    code: str
    action: Action
    line: str = ""  # the rule holds only if this expression is found in the kernel's line
    ends: str = ""  # space-separated patterns of earlier fault codes that this one ends
    meaning: str = ""
    like: str = ""  # a code that accompanies this one; a user's severity for that code applies here too

    @property
    def severity(self) -> FaultSeverity:
        return SEVERITIES[self.action]

    @property
    def gravity(self) -> int:
        return list(SEVERITIES).index(self.action)


@cache
def read_rules(path: str) -> list[Rule]:
    """Parses a faults.csv. Raises DocumentError."""
    check_size(path, data := read_bounded(Path(path), MAX_BYTES))
    lines = text_of(path, data).splitlines(keepends=True)
    numbers = [number for number, line in enumerate(lines, 1) if line.strip() and not line.startswith("#")]
    rows, rules = csv.DictReader((lines[number - 1] for number in numbers), restval=""), []
    try:
        for row in rows:
            if None in row:
                raise ValueError("more cells than the first row has; put text with a comma in quotes")
            rules.append(rule := msgspec.convert(row, Rule))
            compiled("line", rule.line)
    except (ValueError, csv.Error, msgspec.ValidationError) as error:
        raise DocumentError(f"{path}:{numbers[rows.reader.line_num - 1]}: {error}") from None
    if not {"code", "action"} <= set(rows.fieldnames or ()):
        raise DocumentError(f"{path}: its first row must name the columns, with code and action")
    return rules


def table_of(vendor: str | Profile | None) -> Mapping[str, list[Rule]]:
    """The rules by fault code. Without a vendor, or for a standalone profile, only the common ones."""
    if vendor is None or isinstance(vendor, str):
        return _table(vendor)
    return _table(None if vendor.standalone else vendor.name)


@cache
def _table(vendor: str | None) -> Mapping[str, list[Rule]]:
    table: dict[str, list[Rule]] = {}
    for path in filter(None, (files_named("faults.csv").get(vendor or ""), _COMMON)):
        for rule in read_rules(path):
            table.setdefault(rule.code, []).append(rule)
    return table


def rule_for(vendor: str | Profile | None, code: str, line: str = "") -> Rule:
    """The first matching rule. A row `name-*` matches any number, and an unknown fault gets `wait`."""
    table = table_of(vendor)
    for rule in table.get(code, []) + table.get(f"{code.rpartition('-')[0]}-*", []):
        if not rule.line or re.search(rule.line, line):
            return rule
    return Rule(code, "wait")
