"""Gaudi, through HLML. The driver's `status` file is the health check; this adds readings and warnings."""

from __future__ import annotations

import ctypes
import struct
import threading
from typing import Any

from probes.readings import MIB, NOT_LISTED, Readings

_UNINITIALIZED, _UNSUPPORTED, _ALREADY_INITIALIZED, _NOT_FOUND = 1, 3, 5, 6
_STATUSES = {
    _UNINITIALIZED: "not initialised",
    2: "invalid argument",
    7: "insufficient size",
    9: "the driver is not loaded",
    10: "timeout",
    15: "the card is lost",
    20: "out of memory",
    21: "no data",
    49: "unknown error",
}
_BUFFER_BYTES = 256
_ON_CHIP, _ON_BOARD = 0, 1
_SOC_CLOCK = 0
_UNCORRECTED, _SINCE_LOAD = 1, 0
_ROW_CAUSES = {"rows_correctable": 0, "rows_uncorrectable": 1}
_THROTTLED_BY_HEAT = 2
# Reading -> the call, its arguments before the result, and the scale factor.
_NUMBERS: dict[str, tuple[str, tuple[int, ...], float]] = {
    "temperature": ("temperature", (_ON_CHIP,), 1),
    "board_temperature": ("temperature", (_ON_BOARD,), 1),
    "power": ("power_usage", (), 1e-3),
    "utilization": ("utilization_rates", (), 0.01),
    "clock": ("clock_info", (_SOC_CLOCK,), 1e6),
    "pcie_replays": ("pcie_replay_counter", (), 1),
}


class Library:
    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)
        if (status := self._library.hlml_init()) not in (0, _ALREADY_INITIALIZED):
            raise OSError(f"hlml_init: {_describe(status)}")
        self._lock = threading.Lock()
        self._reading: set[str] = set()  # a card that hangs stays here
        self._failed: set[str] = set()  # the cards whose last read had a failure

    def read(self, address: str) -> Readings:
        with self._lock:
            self._reading.add(address)
        try:
            readings = self._read(address)
        finally:
            self._reading.discard(address)
        # Calls fail during the short reset that follows each job, so only a second failure in a row counts.
        if not readings.failures:
            self._failed.discard(address)
        elif address not in self._failed:
            self._failed.add(address)
            readings.failures, readings.checked = {}, True
        return readings

    def _read(self, address: str) -> Readings:
        readings, handle = Readings(), ctypes.c_void_p()
        find = self._library.hlml_device_get_handle_by_pci_bus_id
        status = find(address.encode(), ctypes.byref(handle))
        if status in (_NOT_FOUND, _UNINITIALIZED) and self._start_again(address):
            status = find(address.encode(), ctypes.byref(handle))
        if status == _NOT_FOUND:
            readings.faults[NOT_LISTED] = "it is bound to the driver, but HLML does not list it"
        elif status:
            readings.note_failure("hlml_device_get_handle_by_pci_bus_id", _describe(status), health=True)
        else:
            card = _Card(self._library, handle, readings)
            for read in (_read_warnings, _read_values, _read_traits):
                read(card)
        return readings

    def _start_again(self, address: str) -> bool:
        """Reinitialises HLML, to find a card that the driver has since started. False if HLML is in use."""
        with self._lock:
            if self._reading != {address}:  # another call still uses its handle
                return False
            self._library.hlml_shutdown()
            self._library.hlml_init()
            return True


class _Card:
    def __init__(self, library: ctypes.CDLL, handle: ctypes.c_void_p, readings: Readings) -> None:
        self._library = library
        self._handle = handle
        self.readings = readings

    def ask(
        self, call: str, layout: str, *before: int, after: tuple[int | None, ...] = (), health: bool = False
    ) -> Any:
        """The fields of the result, which comes between the arguments `before` and `after`; or None."""
        name = f"hlml_device_get_{call}"
        function, result = getattr(self._library, name, None), ctypes.create_string_buffer(_BUFFER_BYTES)
        status = function(self._handle, *before, result, *after) if function else _UNSUPPORTED
        if status and status != _UNSUPPORTED:
            self.readings.note_failure(name, _describe(status), health=health)
        return None if status else struct.unpack_from(layout, result)

    def text(self, call: str) -> str:
        found = self.ask(call, f"{_BUFFER_BYTES}s", after=(_BUFFER_BYTES,))
        return found[0].partition(b"\0")[0].decode(errors="surrogateescape").strip() if found else ""


def _read_warnings(card: _Card) -> None:
    faults = card.readings.faults
    if card.ask("replaced_rows_pending_status", "I", health=True) == (1,):
        faults["row-remap-pending"] = "HLML says that a memory row is waiting to be replaced"
    reasons = card.ask("current_clocks_throttle_reasons", "Q", health=True)
    if reasons and reasons[0] & _THROTTLED_BY_HEAT:
        faults["thermal-slowdown"] = "HLML says that it is slowed down by heat"
    if errors := card.ask("total_ecc_errors", "Q", _UNCORRECTED, _SINCE_LOAD, health=True):
        card.readings.values["ecc_uncorrected"] = errors[0]


def _read_values(card: _Card) -> None:
    values = card.readings.values
    for name, (call, arguments, unit) in _NUMBERS.items():
        if found := card.ask(call, "I", *arguments):
            values[name] = round(found[0] * unit, 6)
    for name, cause in _ROW_CAUSES.items():
        if rows := card.ask("replaced_rows", "I", cause, after=(None,)):  # without an array, only the count
            values[name] = rows[0]
    if memory := card.ask("memory_info", "3Q"):
        values |= dict(zip(("memory_free", "memory_total", "memory_used"), memory, strict=True))
        card.readings.traits["memory"] = str(memory[1] // MIB)


def _read_traits(card: _Card) -> None:
    traits = card.readings.traits
    for name in ("serial", "uuid"):
        if text := card.text(name):
            traits[name] = text
    if minor := card.ask("minor_number", "I"):
        traits["index"] = str(minor[0])


def _describe(status: int) -> str:
    return f"{_STATUSES.get(status, 'error')} ({status})"
