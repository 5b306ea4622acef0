"""Calls to libdcmi of any release, which tell a call that fails from one that is unsupported."""

from __future__ import annotations

import ctypes
import struct
from typing import Any, NamedTuple

from probes.readings import Readings

NO_SUCH_CHIP = -8008
OUT = object()  # among a call's arguments: the memory that it fills
_BUFFER_BYTES = 4096  # far more than any of these structures, in case a release has grown one
_UNSUPPORTED = -8255, 0xFFFE  # the ECC call passes on 0xFFFE from an underlying library
_NOT_IN_A_CONTAINER = -8013
_STATUSES = {
    -8001: "invalid argument",
    -8002: "no permission",
    -8005: "internal error",
    -8006: "timeout",
    -8007: "invalid device",
    NO_SUCH_CHIP: "the device does not exist",
    -8009: "an ioctl failed",
    -8010: "a message could not be sent",
    -8011: "no message came back",
    -8012: "not ready yet",
    _NOT_IN_A_CONTAINER: "busy, or not allowed in a container",
    -8017: "being upgraded",
    -8020: "in use",
    **dict.fromkeys(_UNSUPPORTED, "not supported"),
}


class At(NamedTuple):
    """Among a call's arguments: a further output, this many bytes into the same memory."""

    offset: int


class Call(NamedTuple):
    function: str
    layout: str  # a `struct` format for the memory that the call fills
    arguments: tuple[object, ...] = (OUT,)  # after those that name the chip


class Dcmi:
    """The library. From the Ascend 950 on, calls start with `dcmiv2_` and take one chip id, not two."""

    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)
        # Not called again, because the library logs each such call.
        self.unsupported: set[tuple[tuple[int, ...], Call]] = set()
        status = self.call("dcmi_init")
        self.prefix = "dcmi_" if not status else "dcmiv2_"
        if status and self.call("dcmiv2_init"):
            raise OSError(f"dcmi_init: {describe(status)}")

    def call(self, name: str, *arguments: object) -> int:
        function = getattr(self._library, name, None)
        return int(function(*arguments)) if function else _UNSUPPORTED[0]


class Caller:
    """Makes calls for one chip, or global ones if `handle` is empty, and notes failures in `readings`."""

    def __init__(self, dcmi: Dcmi, readings: Readings, handle: tuple[int, ...] = ()) -> None:
        self.dcmi = dcmi
        self.readings = readings
        self.handle = handle
        self.status: int | None = None  # of the last `ask`, if that failed

    def about(self, *handle: int) -> Caller:
        return Caller(self.dcmi, self.readings, handle)

    def ask(self, *calls: Call, health: bool = False, required: bool = False) -> Any:
        """The fields of the first call that is supported, or None.

        Give `health` if its answer could be a fault, and `required` if no release may lack it.
        """
        self.status = None
        calls = tuple(call for call in calls if call.function.startswith(self.dcmi.prefix))
        for call in calls:
            if not required and (self.handle, call) in self.dcmi.unsupported:
                continue
            buffer = ctypes.create_string_buffer(_BUFFER_BYTES)
            status = self.dcmi.call(call.function, *self.handle, *_pointers(call, buffer))
            if not status:
                return struct.unpack_from(call.layout, buffer)
            if status in _UNSUPPORTED:
                self.dcmi.unsupported.add((self.handle, call))
            elif required or status != _NOT_IN_A_CONTAINER:
                self.status = status
                self.readings.note_failure(call.function, describe(status), health=health or required)
                return None
        if required and calls:
            self.readings.note_failure(calls[0].function, "not supported", health=True)
        return None


def _pointers(call: Call, buffer: ctypes.Array[ctypes.c_char]) -> list[object]:
    return [
        buffer if each is OUT else ctypes.byref(buffer, each.offset) if isinstance(each, At) else each
        for each in call.arguments
    ]


def describe(status: int) -> str:
    return f"{_STATUSES.get(status, 'error')} ({status})"


def text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="surrogateescape").strip()
