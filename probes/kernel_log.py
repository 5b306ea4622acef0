"""The kernel's log, from /dev/kmsg. In a snapshot a file of such records stands in."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from msgspec import Struct

from probes.root import HostRoot

_RECORD_BYTES = 8192
_RECORD = re.compile(r"(?m)^[0-9]+,([0-9]{1,20}),([0-9]{1,20}),[^;\n]*;(.*)")


class Record(Struct, frozen=True):
    sequence: int
    at: float  # seconds since boot
    text: str


def parse_records(data: bytes) -> list[Record]:
    found = _RECORD.findall(data.decode(errors="replace"))
    return [
        Record(int(sequence), int(microseconds) / 1e6, text.rstrip())
        for sequence, microseconds, text in found
    ]


class KernelLog:
    """Starts at the oldest record that the kernel still has, or with `skip_old` at the end."""

    def __init__(self, host: HostRoot, *, skip_old: bool = False) -> None:
        self._host = host
        self._returned = 0
        self.descriptor: int | None = None
        if host.live:
            try:
                self.descriptor = os.open(host.locate("/dev/kmsg"), os.O_RDONLY | os.O_NONBLOCK)
                os.lseek(self.descriptor, 0, os.SEEK_END if skip_old else os.SEEK_SET)
            except OSError:
                self.close()

    def close(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
        self.descriptor = None

    @property
    def readable(self) -> bool:
        return self.descriptor is not None if self._host.live else self._host.exists("/dev/kmsg")

    def new_records(self) -> Iterator[Record]:
        if not self._host.live:
            for record in parse_records(self._host.read("/dev/kmsg") or b"")[self._returned :]:
                self._returned += 1
                yield record
        while self.descriptor is not None:
            try:
                data = os.read(self.descriptor, _RECORD_BYTES)
            except BrokenPipeError:  # the ring buffer overtook us; the sequence numbers show the gap
                continue
            except BlockingIOError:
                return
            except OSError:
                data = b""
            if not data:  # such as /dev/null mounted in its place
                self.close()
            yield from parse_records(data)
