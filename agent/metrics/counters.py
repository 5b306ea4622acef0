"""The counters file of dcgm-exporter and MOFFETT's DCSM exporter: rows of `FIELD, type, help`."""

from __future__ import annotations

import csv
import logging
import re
from pathlib import Path

from msgspec import Struct

from agent.metrics.counter_fields import counter_fields
from modules.verdict import Verdict, failed, ready
from probes.document import DocumentError, shortened, suggest
from probes.text import safe_text
from probes.text_files import check_size, file_stamp, read_bounded, text_of
from probes.vendors import files_named

log = logging.getLogger(__name__)

MAX_BYTES = 256 << 10
BUILT_IN = "default"
_TYPES = ("gauge", "counter", "label", "histogram", "summary")
# A spreadsheet saves with semicolons or tabs, and rows are then pasted in with commas. The csv module takes
# one delimiter, so each row's is the one that ends its first cell. Tabs before a comma are padding.
_DELIMITER = re.compile(r"[^,;\t]*(?:\t[\t ]*)?([,;])")
_QUOTED_OR_NO_BREAK_SPACE = re.compile('("[^"]*")|\xa0')


class Counter(Struct, frozen=True):
    field: str  # also the name of the series
    type: str
    help: str

    @property
    def source(self) -> str:
        """The field that supplies the value: its own, or the current one behind a legacy name."""
        return counter_fields().legacy_fields.get(self.field, self.field)

    @property
    def supported(self) -> bool:
        known = counter_fields()
        if self.type == "label":
            return self.source in known.label_fields or self.source in known.fields
        return self.source in known.fields and self.type in ("gauge", "counter")


def parse_counters(source: str, data: bytes) -> list[Counter]:
    check_size(source, data, MAX_BYTES)
    counters: dict[str, Counter] = {}
    for number, line in enumerate(text_of(source, data).split("\n"), 1):
        try:
            counter = _parse_row(_QUOTED_OR_NO_BREAK_SPACE.sub(lambda found: found[1] or " ", line).strip())
            if counter and counters.setdefault(counter.field, counter).type != counter.type:
                raise ValueError(f"{counter.field} is already listed as a {counters[counter.field].type}")
        except (ValueError, csv.Error) as error:
            raise DocumentError(f"{source}:{number}: {error}") from None
    return list(counters.values())


def _parse_row(line: str) -> Counter | None:
    # A spreadsheet may quote a comment, and add empty cells.
    if not line.strip(',;\t" \xa0') or line.lstrip('"').startswith("#") or line.lower().startswith("sep="):
        return None
    delimiter = found[1] if (found := _DELIMITER.match(line)) else "\t"
    row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    if len(row) < 3:
        raise ValueError("expected three fields: FIELD, gauge|counter|label, help")
    field, kind = row[0].strip().upper(), row[1].strip().lower()
    known = counter_fields()
    is_field = re.fullmatch(
        rf"(?a)({'|'.join(prefix for each in known.prefixes for prefix in each)})\w+", field
    )
    if not is_field and "type" in kind:  # a header
        return None
    if field.lower() in known.legacy_names:
        field = field.lower()
    elif not is_field:
        kinds = " or ".join(f"{prefixes[0]}*" for prefixes in known.prefixes)
        raise ValueError(f"{shortened(row[0].strip())!r} is not a {kinds} field")
    if kind not in _TYPES:
        raise ValueError(f"unknown type {shortened(row[1].strip())!r}; {suggest(kind, _TYPES[:3])}")
    about = ", ".join(filter(None, map(str.strip, row[2:])))
    return Counter(field, kind, safe_text(about.encode()))


def read_counters(name: str) -> list[Counter]:
    """Returns the file's supported rows, and logs one warning for the others."""
    if name == BUILT_IN:
        return [counter for path in files_named("counters.csv").values() for counter in read_counters(path)]
    path = Path(name)
    counters = parse_counters(str(path), read_bounded(path, MAX_BYTES))
    if skipped := [counter.field for counter in counters if not counter.supported]:
        log.warning("%s: skipping what accelnode cannot supply: %s", path, ", ".join(skipped))
    return [counter for counter in counters if counter.supported]


class CountersFile:
    """Reloads on change, and keeps the last good content through a bad edit."""

    def __init__(self, name: str | None) -> None:
        """Raises DocumentError if the file is bad at the start."""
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
