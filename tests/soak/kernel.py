"""What a kernel does that plain files cannot: its log, its events, and reads that do not return."""

import fcntl
import os
import select
import socket
import struct
import time
from collections import deque
from contextlib import suppress

from tests.soak.waiting import wait_until

_NETLINK_KOBJECT_UEVENT = 15
_PIPE_BYTES = 1 << 20  # room for 256 packets
_RING_RECORDS = 200


def announce(action, path, subsystem, **more):
    """Has the kernel send a uevent to the listeners of this network namespace, and to no others."""
    fields = {"ACTION": action, "DEVPATH": path, "SUBSYSTEM": subsystem, **more}
    body = "".join([f"{action}@{path}\0", *(f"{key}={value}\0" for key, value in fields.items())]).encode()
    # Length, the first type that is not netlink's own, the request flag, and no sequence number or port.
    header = struct.pack("IHHII", 16 + len(body), 16, 1, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_KOBJECT_UEVENT) as kernel:
        kernel.sendto(header + body, (0, 0))


class KernelLog:
    """A FIFO that acts as /dev/kmsg: a read gives one record, and a new reader gets the old ones first."""

    def __init__(self, path):
        self._path = path
        self._ring = deque(maxlen=_RING_RECORDS)
        self._sequence = 0
        self._pipe = None

    def attach(self):
        """Creates a fresh FIFO with the old records. Call this before a new reader starts."""
        self._path.unlink(missing_ok=True)
        os.mkfifo(self._path)
        self._pipe = os.open(self._path, os.O_RDWR)
        fcntl.fcntl(self._pipe, fcntl.F_SETFL, os.O_DIRECT)  # packet mode
        fcntl.fcntl(self._pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        for record in self._ring:
            self._send(record)

    def detach(self):
        os.close(self._pipe)
        self._pipe = None

    def write(self, text, *, keep=True):
        """Without `keep` only the present reader gets it, as if the ring had overwritten it since."""
        record = f"3,{self._sequence},{time.monotonic_ns() // 1000},-;{text}\n".encode()
        self._sequence += 1
        if keep:
            self._ring.append(record)
        if self._pipe is not None:
            self._send(record)

    def _send(self, record):
        def objections():
            has_room = select.select([], [self._pipe], [], 1)[1]
            return [] if has_room else ["the kernel log is not being read"]

        wait_until(objections)
        os.write(self._pipe, record)


class BlockedFile:
    """Replaces a file with a FIFO, so that reads block. The kernel would break a file lease after 45 s."""

    def __init__(self, path, fifo):
        self._fifo = fifo  # a hard link, which stays when the file is put back
        os.mkfifo(fifo)
        os.link(fifo, draft := path.with_name("blocked"))
        draft.replace(path)

    def wake_readers(self):
        """Unblocks the readers, which get end of file."""
        with suppress(OSError):  # no reader is waiting
            os.close(os.open(self._fifo, os.O_WRONLY | os.O_NONBLOCK))
