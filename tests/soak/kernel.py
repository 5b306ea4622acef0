"""What a kernel does that plain files cannot: its log, its events, and reads that do not return."""

import fcntl
import os
import select
import socket
import struct
import time
from collections import deque

from tests.soak.waiting import wait_until

_NETLINK_KOBJECT_UEVENT = 15
_PIPE_BYTES = 1 << 20  # room for 256 packets
_RING_RECORDS = 200
_LEASE_RENEWAL = 30  # the kernel breaks a lease 45 s after someone began to wait for it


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
        """Call it before a new reader starts."""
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
    """Opening it blocks until `release`, because we hold a write lease on it."""

    def __init__(self, directory, name):
        self._directory = os.open(directory, os.O_DIRECTORY)  # it moves when its card leaves the bus
        self._name = name
        self._content = (directory / name).read_bytes()
        self._leases = []
        self._renew_at = 0
        self.renew()

    def renew(self):
        if time.monotonic() >= self._renew_at:
            # A lease is refused on a file that someone has open, so it is taken on a copy.
            copy = os.open("leased", os.O_WRONLY | os.O_CREAT, 0o644, dir_fd=self._directory)
            os.write(copy, self._content)
            fcntl.fcntl(copy, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            fcntl.fcntl(copy, fcntl.F_SETOWN, 0)  # no SIGIO when a reader comes
            os.rename("leased", self._name, src_dir_fd=self._directory, dst_dir_fd=self._directory)
            self._leases.append(copy)
            self._renew_at = time.monotonic() + _LEASE_RENEWAL

    def release(self):
        for descriptor in (*self._leases, self._directory):
            os.close(descriptor)
