"""Hygon, from the files that its driver has in common with amdgpu."""

from __future__ import annotations

import errno
import os
import re

from probes.readings import Readings
from probes.root import HostRoot
from probes.unknown import Unreadable

# Name -> file and divisor.
_HWMON = {
    "utilization": ("gpu_busy_percent", 100),
    "memory_utilization": ("mem_busy_percent", 100),
    "memory_total": ("mem_info_vram_total", 1),
    "memory_used": ("mem_info_vram_used", 1),
    "temperature": ("hwmon/hwmon*/temp1_input", 1000),
    "junction_temperature": ("hwmon/hwmon*/temp2_input", 1000),
    "memory_temperature": ("hwmon/hwmon*/temp3_input", 1000),
    "power": ("hwmon/hwmon*/power1_average", 10**6),
    "power_limit": ("hwmon/hwmon*/power1_cap", 10**6),
    "clock": ("hwmon/hwmon*/freq1_input", 1),
    "memory_clock": ("hwmon/hwmon*/freq2_input", 1),
}
_KEPT_BY_THE_DRIVER = {"memory_total", "memory_used", "power_limit"}  # these answer for a dead card too
_NO_SUCH_SENSOR = os.strerror(errno.EOPNOTSUPP)


def add_readings(entry: HostRoot, readings: Readings) -> None:
    """Adds the sensors. The driver has no health check, so a card counts as checked unless all fail."""
    paths = {name: found[0] for name, (pattern, _) in _HWMON.items() if (found := entry.glob(pattern))}
    failing = {}
    for name, path in paths.items():
        (content,) = entry.contents([path])  # each with a deadline of its own, as a sensor can take a second
        if isinstance(content, bytes) and re.fullmatch(rb"-?[0-9]{1,20}", content.strip()):
            readings.values[name] = int(content) / _HWMON[name][1]
        elif isinstance(content, bytes):
            failing[path] = "not a number"
        elif isinstance(content, Unreadable) and content.why != _NO_SUCH_SENSOR:
            failing[path] = content.why
    sensed = readings.values.keys() & (_HWMON.keys() - _KEPT_BY_THE_DRIVER)
    for path, answer in failing.items():
        readings.note_failure(path, answer, health=not sensed)
    if "memory_total" in readings.values:
        readings.traits["memory"] = str(int(readings.values["memory_total"]) >> 20)
    if serial := entry.text("serial_number"):
        readings.traits["serial"] = serial
