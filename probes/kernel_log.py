"""The kernel's log, from /dev/kmsg or a FIFO in its place. In a snapshot a file of such records stands in."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import re
import sys
import termios
from collections.abc import Iterator
from contextlib import closing

from msgspec import Struct

from probes.root import HostRoot
from probes.text import safe_name

BLOCK_RECORDS = 500  # read and parsed in one go
_BLOCK_BYTES = 128 << 10
_RECORD_BYTES = 8192  # the kernel formats none that is longer
_RECORD = re.compile(r"(?m)^[0-9]+,([0-9]{1,20}),([0-9]{1,20}),[^;\n]*;(.*)")

# /dev/kmsg gives one record to a read, and os.read releases the GIL for each. A busy thread that takes it
# keeps it for 5 ms, while the ring buffer fills. A call through PyDLL keeps the GIL, and ours never block.
_read = ctypes.PyDLL(None, use_errno=True).read
_read.argtypes, _read.restype = (ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t), ctypes.c_ssize_t


class Record(Struct, frozen=True):
    sequence: int
    at: float  # seconds since boot
    text: str


def parse_records(data: bytes) -> list[Record]:
    found = _RECORD.findall(data.decode(errors="surrogateescape"))
    return [
        Record(int(sequence), int(microseconds) / 1e6, safe_name(text.rstrip()))
        for sequence, microseconds, text in found
    ]


class KernelLog:
    """Starts at the oldest record that the kernel still has, or with `skip_old` at the end."""

    def __init__(self, host: HostRoot, *, skip_old: bool = False) -> None:
        self._host = host
        self._returned = 0  # of a snapshot's records
        self._unread: Iterator[Record] = iter(())
        self._partial = b""  # a read of a FIFO can end in mid-record
        self._bytes_read = 0
        self._fifo = False
        self.descriptor: int | None = None
        if host.live:
            try:
                path = host.locate("/dev/kmsg")
                self._fifo = path.is_fifo()
                # A FIFO without a writer always reads as EOF, so open it for writing too.
                self.descriptor = os.open(path, (os.O_RDWR if self._fifo else os.O_RDONLY) | os.O_NONBLOCK)
                if skip_old:  # fails on a FIFO, which leaves its records to the main reader
                    os.lseek(self.descriptor, 0, os.SEEK_END)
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
        """Yields records up to the log's present end, however fast it grows. Unconsumed ones are kept."""
        yield from self._unread
        for records in self._blocks():
            self._unread = iter(records)
            yield from self._unread

    def _blocks(self) -> Iterator[list[Record]]:
        if not self._host.live:
            records = parse_records(self._host.read("/dev/kmsg") or b"")[self._returned :]
            self._returned += len(records)
            yield records
            return
        records, more = self._read_block()
        yield records
        if more:
            yield from self._rest_of_fifo() if self._fifo else self._rest_of_device()

    def _rest_of_fifo(self) -> Iterator[list[Record]]:
        if self.descriptor is None:
            return
        waiting = int.from_bytes(fcntl.ioctl(self.descriptor, termios.FIONREAD, bytes(4)), sys.byteorder)
        end, more = self._bytes_read + waiting, True
        while more and self._bytes_read < end:
            records, more = self._read_block()
            yield records

    def _rest_of_device(self) -> Iterator[list[Record]]:
        # The kernel does not report its last sequence number. A second reader at the end sees the next one.
        with closing(KernelLog(self._host, skip_old=True)) as later:
            end: int | None = None
            while True:
                records, more = self._read_block()
                yield records
                if end is None and (newer := later._read_block()[0]):
                    end = newer[0].sequence
                if not more or (end is not None and records and records[-1].sequence >= end):
                    return

    def _read_block(self) -> tuple[list[Record], bool]:
        """Some records, and whether there may be more."""
        if self.descriptor is None:
            return [], False
        buffer, data, more = ctypes.create_string_buffer(_RECORD_BYTES), bytearray(self._partial), True
        view = memoryview(buffer)
        for _ in range(BLOCK_RECORDS):
            size = _read(self.descriptor, buffer, _RECORD_BYTES)
            if size > 0:
                data += view[:size]
                self._bytes_read += size
                if len(data) >= _BLOCK_BYTES:
                    break
            # EPIPE: unread records were overwritten. The sequence numbers show the gap.
            elif size == 0 or ctypes.get_errno() not in (errno.EPIPE, errno.EINTR):
                more = False
                if size == 0 or ctypes.get_errno() != errno.EAGAIN:  # such as /dev/null mounted in its place
                    data += b"\n"
                    self.close()
                break
        whole, _, partial = bytes(data).rpartition(b"\n")
        self._partial = partial[:_RECORD_BYTES]
        return parse_records(whole), more
