"""Calls to libcndev of any release, which tell a call that fails from one that is unsupported."""

from __future__ import annotations

import ctypes
import struct
from typing import Any, NamedTuple

from probes.readings import Readings

DEVICE_FAULTY = 18
_API_VERSIONS = 6, 5  # the headers of 2021 and 2022 end at 5
_BUFFER_BYTES = 4096  # far more than any of these structures, in case a release has grown one
_BAD_VERSION, _UNSUPPORTED, _NO_SUCH_LINK = 3, 10, 11
_STATUSES = {
    1: "no driver",
    2: "the driver is too old",
    4: "not initialised",
    5: "invalid argument",
    6: "invalid device",
    7: "unknown error",
    8: "out of memory",
    12: "no devices",
    13: "no permission",
    15: "in use",
    17: "timeout",
    DEVICE_FAULTY: "the device is faulty",
}


class Call(NamedTuple):
    function: str
    layout: str  # a `struct` format for the structure that the call fills
    versioned: bool = True  # that structure starts with the API version
    grew: bool = False  # older releases lack the last fields, which then read as large negative numbers


class Mlu:
    """Makes calls for one card, or global ones without a handle, and notes failures in `readings`."""

    def __init__(self, library: ctypes.CDLL, readings: Readings, handle: int | None = None) -> None:
        self._library = library
        self._arguments = () if handle is None else (handle,)
        self.handle = handle or 0
        self.readings = readings
        self.status: int | None = None  # of the last `ask`, if that failed

    def ask(self, *calls: Call, port: int | None = None, health: bool = False, required: bool = False) -> Any:
        """The fields of the first call that is supported, or None.

        Give `health` if its answer could be a fault, and `required` if no release may lack it.
        """
        self.status = None
        arguments = self._arguments if port is None else (*self._arguments, port)
        for call in calls:
            status, buffer = self._call(call, arguments)
            if not status:
                return struct.unpack_from(call.layout, buffer)
            if status not in (_BAD_VERSION, _UNSUPPORTED) and (port is None or status != _NO_SUCH_LINK):
                self.status = status
                self.readings.note_failure(call.function, describe(status), health=health or required)
                return None
        if required:
            self.readings.note_failure(calls[0].function, "not supported", health=True)
        return None

    def link_count(self) -> int:
        count = getattr(self._library, "cndevGetMLULinkPortNumber", None)
        return int(count(*self._arguments)) if count else 0

    def _call(self, call: Call, arguments: tuple[int, ...]) -> tuple[int, bytes]:
        if (function := getattr(self._library, call.function, None)) is None:
            return _UNSUPPORTED, b""
        for version in _API_VERSIONS if call.versioned else (0,):
            blank = struct.pack("i", version).ljust(_BUFFER_BYTES, b"\x80" if call.grew else b"\0")
            buffer = ctypes.create_string_buffer(blank, _BUFFER_BYTES)
            if (status := function(buffer, *arguments)) != _BAD_VERSION:
                return status, buffer.raw
        return _BAD_VERSION, b""


def describe(status: int) -> str:
    return f"{_STATUSES.get(status, 'error')} ({status})"
