"""A Gaudi's health, from the driver's `status` file; and its sensors, where HLML does not give them."""

from __future__ import annotations

import re

from probes.readings import NOT_LISTED, Readings
from probes.root import HostRoot, text_of
from probes.unknown import Unreadable
from probes.vendors.gaudi.accel_device import STARTING, find_accel_device, normal_status

_OPERATIONAL = "operational"
# The driver resets a Gaudi2 or Gaudi3 whenever a job closes it.
_BUSY = ("in reset after device release", STARTING)
_FAULTS = {"in reset": "gaudi-in-reset", "needs reset": "gaudi-needs-reset", "disabled": "gaudi-disabled"}
# hwmon prescribes microwatts, and the driver passes on the firmware's number, which elsewhere it gives as
# milliwatts. No card draws under 5 W or over 5 kW, so the size tells which it is.
_MOST_MILLIWATTS = 5_000_000


def add_readings(entry: HostRoot, readings: Readings) -> None:
    device = find_accel_device(entry)
    if device is None:  # the card is still starting, and is not offered yet
        return
    (content,) = device.files.contents(["status"])
    if not isinstance(content, bytes):
        why = content.why if isinstance(content, Unreadable) else "no such file"
        readings.note_failure("status", why, health=True)
        return
    text = text_of(content) or ""
    status = normal_status(text)
    if status == _OPERATIONAL:
        # Readings need `index` to count as all clear, which ends a pending reset fault.
        readings.traits.setdefault("index", str(device.minor))
        _add_sensors(entry, device.files, readings)
    elif status in _BUSY or status in _FAULTS:
        # The driver refuses HLML's calls in these states, so drop those failures in favour of the status.
        readings.failures.clear()
        readings.faults.pop(NOT_LISTED, None)
        readings.checked, readings.errors = True, 0
        if status in _FAULTS:
            readings.faults[_FAULTS[status]] = f"the driver gives its status as '{text}'"
    else:
        readings.note_failure("status", f"unknown status '{text[:40]}'", health=True)


def _add_sensors(function: HostRoot, files: HostRoot, readings: Readings) -> None:
    """Adds only the readings that HLML has not given, since each read is a message to the firmware."""
    values = readings.values

    def numbers(name: str, directory: HostRoot, pattern: str) -> list[int]:
        paths = [] if name in values else directory.glob(pattern)
        return [number for path in paths if (number := _number(directory, path, readings)) is not None]

    # The firmware does not say which sensor is where.
    if millidegrees := numbers("temperature", function, "hwmon/hwmon*/temp*_input"):
        values["temperature"] = max(millidegrees) / 1000
    for power in numbers("power", function, "hwmon/hwmon*/power1_input"):
        values["power"] = power / (10**6 if power > _MOST_MILLIWATTS else 1000)
    for milliwatts in numbers("power_limit", files, "max_power"):
        values["power_limit"] = milliwatts / 1000
    for megahertz in numbers("clock", files, "clk_cur_freq_mhz"):
        values["clock"] = megahertz * 10**6


def _number(directory: HostRoot, path: str, readings: Readings) -> int | None:
    (content,) = directory.contents([path])
    if isinstance(content, bytes) and re.fullmatch(rb"-?[0-9]{1,20}", content.strip()):
        return int(content)
    if isinstance(content, (bytes, Unreadable)):
        why = "not a number" if isinstance(content, bytes) else content.why
        readings.note_failure(path, why, health=False)
    return None
