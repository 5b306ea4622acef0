"""Readings from amdgpu's own files: sensors, RAS counters and bad pages.

Two files are left alone: `xgmi_error` is cleared by a read, and `pcie_bw` takes a second.
"""

from __future__ import annotations

import errno
import os
import re
from collections import Counter

from probes.readings import Readings
from probes.root import HostRoot, text_of
from probes.unknown import Unsupported

# Name -> file and divisor. The driver answers these from memory, so they work for a dead card too.
_KEPT = {"memory_total": ("mem_info_vram_total", 1), "memory_used": ("mem_info_vram_used", 1)}
_FROM_THE_CARD = {
    "utilization": ("gpu_busy_percent", 100),
    "memory_utilization": ("mem_busy_percent", 100),
    "pcie_replays": ("pcie_replay_count", 1),
}
# By label, since a sensor's number differs from model to model.
_LABELLED = {
    "edge": ("edge_temperature", 1000),
    "junction": ("junction_temperature", 1000),
    "mem": ("memory_temperature", 1000),
    "sclk": ("clock", 1),
    "mclk": ("memory_clock", 1),
}
_TRAITS = {
    "serial": "serial_number",
    "partNumber": "product_number",
    "computePartition": "current_compute_partition",
    "memoryPartition": "current_memory_partition",
}
_RAS_READINGS = {"ue": "ecc_uncorrected", "ce": "ecc_corrected", "de": "ecc_deferred"}
_RAS_COUNT = re.compile(r"(?m)^(ue|ce|de): *([0-9]{1,20})$")
_BAD_PAGES = "ras/gpu_vram_bad_pages"
_BAD_PAGE = re.compile(r"0x[0-9a-f]+ *: *0x[0-9a-f]+ *: *([RPF])")
_NO_SUCH_SENSOR = os.strerror(errno.EOPNOTSUPP)


def add_readings(entry: HostRoot, readings: Readings) -> None:
    for name, text in zip(_TRAITS, entry.texts(list(_TRAITS.values())), strict=True):
        if text:
            readings.traits[name] = text
    for name, (path, divisor) in _KEPT.items():
        _add_number(entry, readings, name, path, divisor)
    # An older driver wakes a sleeping card to read a sensor, and a newer one refuses.
    if not _sleeps(entry):
        _add_sensors(entry, readings)
        _add_ras_counters(entry, readings)
        _add_bad_pages(entry, readings)


def _sleeps(entry: HostRoot) -> bool:
    return entry.text("power/runtime_status") in ("suspending", "suspended", "resuming")


def _read(entry: HostRoot, path: str, readings: Readings, *, health: bool) -> str | None:
    (content,) = entry.contents([path])  # each with a deadline of its own, as most ask the firmware
    if isinstance(content, bytes):
        return text_of(content)
    if not isinstance(content, Unsupported) and content.why != _NO_SUCH_SENSOR:
        readings.note_failure(path, content.why or "no answer", health=health)
    return None


def _add_number(entry: HostRoot, readings: Readings, name: str, path: str, divisor: int) -> bool:
    text = _read(entry, path, readings, health=False)
    if text is not None and re.fullmatch("-?[0-9]{1,20}", text):
        readings.values[name] = int(text) / divisor
    elif text is not None:
        readings.note_failure(path, "not a number", health=False)
    return name in readings.values


def _add_sensors(entry: HostRoot, readings: Readings) -> None:
    """Adds the sensors. If all fail, the card is unchecked; having none, as a VF may, is no failure."""
    sensors = [(name, path, divisor) for name, (path, divisor) in _FROM_THE_CARD.items()]
    for hwmon in entry.glob("hwmon/hwmon*")[:1]:
        labels = [f"{hwmon}/{name}" for name in entry.names(hwmon, "temp*_label", "freq*_label") or ()]
        for path, label in zip(labels, entry.texts(labels), strict=True):
            if label in _LABELLED:
                name, divisor = _LABELLED[label]
                sensors.append((name, path.removesuffix("label") + "input", divisor))
        sensors += [("power", f"{hwmon}/power1_{kind}", 10**6) for kind in ("input", "average")]
        _add_number(entry, readings, "power_limit", f"{hwmon}/power1_cap", 10**6)
    values, errors = readings.values, readings.errors
    for name, path, divisor in sensors:
        if name not in values:
            _add_number(entry, readings, name, path, divisor)
    if readings.errors > errors and not any(name in values for name, *_ in sensors) and not _sleeps(entry):
        readings.checked = False
    # From the MI300 on there is no sensor at the edge.
    if (chip := values.get("edge_temperature", values.get("junction_temperature"))) is not None:
        values["temperature"] = chip


def parse_ras_counts(text: str) -> dict[str, int] | None:
    """The error counts by kind. None for other text, such as "Query currently inaccessible" in a reset."""
    counts = {kind: int(count) for kind, count in _RAS_COUNT.findall(text)}
    return counts if "ue" in counts and "ce" in counts else None


def _add_ras_counters(entry: HostRoot, readings: Readings) -> None:
    blocks: dict[str, dict[str, int]] = {}  # a block that has both files counts once
    errors = readings.errors
    for name in entry.names("ras", "*_err_count", "aca_*") or ():
        text = _read(entry, f"ras/{name}", readings, health=True)
        if text is not None and (counts := parse_ras_counts(text)):
            block = blocks.setdefault(name.removeprefix("aca_").removesuffix("_err_count"), {})
            block |= {kind: max(count, block.get(kind, 0)) for kind, count in counts.items()}
        elif text is not None:
            readings.note_failure(f"ras/{name}", text[:60] or "empty", health=True)
    if failed := [f"{counts['ue']} in {block}" for block, counts in blocks.items() if counts["ue"]]:
        readings.faults["amdgpu-uncorrectable"] = (
            f"its RAS counters show uncorrectable errors: {', '.join(failed)}"
        )
    if readings.errors == errors:  # a sum that lacks a block would look like a counter's reset
        for kind, name in _RAS_READINGS.items():
            if found := [counts[kind] for counts in blocks.values() if kind in counts]:
                readings.values[name] = sum(found)


def _add_bad_pages(entry: HostRoot, readings: Readings) -> None:
    if (text := _read(entry, _BAD_PAGES, readings, health=True)) is None:
        return
    states = Counter(_BAD_PAGE.findall(text))
    if text and not states:
        readings.note_failure(_BAD_PAGES, "not a list of pages", health=True)
        return
    readings.values |= {
        "pages_retired": states["R"],
        "pages_pending": states["P"],
        "pages_failed": states["F"],
    }
    if states["P"]:
        readings.faults["page-retirement-pending"] = f"bad pages that are still in use: {states['P']}"
    if states["F"]:
        readings.faults["amdgpu-retirement-failed"] = f"bad pages that could not be retired: {states['F']}"
