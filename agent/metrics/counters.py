"""The counters file of dcgm-exporter and MOFFETT's DCSM exporter: rows of `FIELD, type, help`."""

from __future__ import annotations

import csv
import logging
import re
from pathlib import Path

from msgspec import Struct

from agent.metrics.exporters import FIELDS, LABEL_FIELDS
from modules.verdict import Verdict, failed, ready
from probes.document import DocumentError, check_size, decode_text, file_stamp, read_bounded, suggest

log = logging.getLogger(__name__)

MAX_BYTES = 256 << 10
BUILT_IN = "default"
_DEFAULT = Path(__file__).with_name("default-counters.csv")
_TYPES = ("gauge", "counter", "label", "histogram", "summary")


class Counter(Struct, frozen=True):
    field: str
    type: str
    help: str

    @property
    def supported(self) -> bool:
        if self.type == "label":
            return self.field in LABEL_FIELDS or self.field in FIELDS
        return self.field in FIELDS and self.type in ("gauge", "counter")


def parse_counters(source: str, data: bytes) -> list[Counter]:
    check_size(source, data, MAX_BYTES)
    counters: dict[str, Counter] = {}
    for number, line in enumerate(decode_text(source, data).split("\n"), 1):
        try:
            counter = _parse_row(line.strip())
            if counter and counters.setdefault(counter.field, counter).type != counter.type:
                raise ValueError(f"{counter.field} is already listed as a {counters[counter.field].type}")
        except (ValueError, csv.Error) as error:
            raise DocumentError(f"{source}:{number}: {error}") from None
    return list(counters.values())


def _parse_row(line: str) -> Counter | None:
    # A spreadsheet may save with semicolons or tabs, quote a comment, and add empty cells.
    if not line.strip(',;\t" ') or line.lstrip('"').startswith("#") or line.lower().startswith("sep="):
        return None
    separator = re.search(r"[,;]", line.partition("\t")[0]) or re.search(r"\t(?![\t ]*[,;])|[,;]", line)
    row = next(csv.reader([line], delimiter=separator[0] if separator else ",", skipinitialspace=True))
    if len(row) < 3:
        raise ValueError("expected three fields: FIELD, gauge|counter|label, help")
    field, kind = row[0].strip().upper(), row[1].strip().lower()
    is_field = re.fullmatch(r"(?a)(DCGM_(FI|EXP)|DCSM_FI)_\w+", field)
    if not is_field and "type" in kind:  # a header
        return None
    if not is_field:
        raise ValueError(f"{row[0].strip()!r} is not a DCGM_FI_* or DCSM_FI_* field")
    if kind not in _TYPES:
        raise ValueError(f"unknown type {row[1].strip()!r}; {suggest(kind, _TYPES[:3])}")
    return Counter(field, kind, ", ".join(filter(None, map(str.strip, row[2:]))))


def read_counters(name: str) -> list[Counter]:
    """The supported rows. The others make one warning."""
    path = _DEFAULT if name == BUILT_IN else Path(name)
    counters = parse_counters(str(path), read_bounded(path, MAX_BYTES))
    if skipped := [counter.field for counter in counters if not counter.supported]:
        log.warning("%s: skipping what accelnode cannot supply: %s", path, ", ".join(skipped))
    return [counter for counter in counters if counter.supported]


class CountersFile:
    """Reloads on change, and keeps the last good content through a bad edit."""

    def __init__(self, name: str | None) -> None:
        """A file that is bad from the start is an error."""
        self._stamp = _stamp(name)
        self.counters = read_counters(name) if name else []
        self.verdict: Verdict | None = ready("written", name) if name else None

    def is_behind(self, name: str | None) -> bool:
        return _stamp(name) != self._stamp

    def refresh(self, name: str | None) -> None:
        self._stamp = _stamp(name)
        if not name:
            self.counters, self.verdict = [], None
            return
        try:
            self.counters, self.verdict = read_counters(name), ready("written", name)
            log.info("%s: now serving %d fields", name, len(self.counters))
        except DocumentError as error:
            self.verdict = failed(
                "bad-counters", str(error), "Correct it. Until then its last good content is served."
            )
            log.error("%s; keeping its last good content", error)


def _stamp(name: str | None) -> object:
    return name and (name, file_stamp(Path(name)))
