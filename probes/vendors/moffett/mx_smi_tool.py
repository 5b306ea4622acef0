"""MOFFETT, from the output of `mx-smi select`."""

from __future__ import annotations

import re

from probes.pci import PciAddress
from probes.readings import MIB, Readings, unchecked

BANNER = "MOFFETT-SMI"  # MetaX has an unrelated tool of the same name

# Field -> our name, and what it is multiplied by.
_VALUES = {
    "temperature": ("temperature", 1),
    "power.draw": ("power", 1),
    "power.limit": ("power_limit", 1),
    "utilization": ("utilization", 0.01),
    "frequency": ("clock", 1e6),
    **{f"memory.{part}": (f"memory_{part}", MIB) for part in ("total", "used", "free", "reserved")},
    **{
        f"ecc.errors.{kind}.volatile.device_memory": (f"ecc_{kind}", 1)
        for kind in ("corrected", "uncorrected")
    },
}
_TRAITS = {
    "index": "index",
    "uuid": "uuid",
    "serial": "serial",
    "board": "board",
    "firmware_version": "firmware",
}
FIELDS = ("pci.bus_id", *_TRAITS, *_VALUES)
OLDER_FIELDS = tuple(field for field in FIELDS if not field.startswith("ecc."))  # release 2.1 has no ECC
QUERIES = tuple(("select", "-f", *fields) for fields in (FIELDS, OLDER_FIELDS))
_UNSUPPORTED = ("", "n/a", "[n/a]", "not supported")
# The manual does not say whether a unit follows the number.
_NUMBER = re.compile(r"(-?[0-9]{1,15}(?:\.[0-9]+)?) ?[A-Za-z%]*")


def only(index: int) -> tuple[str, ...]:
    return "-i", str(index)


def parse(output: str) -> dict[str, Readings]:
    rows = [[cell.strip() for cell in line.split(",")] for line in output.splitlines()]
    header = next((row for row in rows if "pci.bus_id" in row), [])
    devices: dict[str, Readings] = {}
    column = header.index("pci.bus_id") if header else 0
    for row in rows if header else ():
        if len(row) > column and (address := PciAddress.parse(row[column])):
            whole = len(row) == len(header)
            devices[str(address)] = (
                _readings(dict(zip(header, row, strict=True)))
                if whole
                else unchecked("mx-smi select", "its row does not have the header's columns")
            )
    return devices


def _readings(row: dict[str, str]) -> Readings:
    cells = {field: cell for field, cell in row.items() if cell.lower() not in _UNSUPPORTED}
    readings = Readings(traits={name: cells[field] for field, name in _TRAITS.items() if field in cells})
    for field, (name, scale) in _VALUES.items():
        if number := _NUMBER.fullmatch(cells.get(field, "")):
            readings.values[name] = round(float(number[1]) * scale, 6)
        elif field in cells:
            readings.note_failure(field, f"'{cells[field][:40]}'", health=name == "ecc_uncorrected")
    if not readings.values:
        readings.note_failure("mx-smi select", "its row has no reading", health=True)
    if "memory_total" in readings.values:
        readings.traits["memory"] = str(int(readings.values["memory_total"]) // MIB)
    return readings
