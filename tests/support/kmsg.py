"""A stand-in for /dev/kmsg on a made-up live host."""

import fcntl
import os
from collections import deque

from agent.persistence.memory import uptime

_PIPE_BYTES = 1 << 20  # the largest pipe that needs no privilege; a record takes a page


class Kmsg:
    """A FIFO in packet mode: a read gives one record, and a full buffer drops the oldest.

    Unlike the real one it cannot seek, and a record goes to one reader only. Records that the FIFO has no
    room for wait here until the next call of `log`.
    """

    def __init__(self, root, records=256, sequence=0):
        path = root / "dev/kmsg"
        path.parent.mkdir(exist_ok=True)
        if not path.is_fifo():
            path.unlink(missing_ok=True)
            os.mkfifo(path)
        self.sequence = sequence
        self.overwritten = 0
        self.descriptor = os.open(path, os.O_RDWR)
        fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_NONBLOCK | os.O_DIRECT)
        page = os.sysconf("SC_PAGE_SIZE")
        size = fcntl.fcntl(self.descriptor, fcntl.F_SETPIPE_SZ, min(records * page, _PIPE_BYTES))
        self._waiting, self._most_waiting = deque(), max(records - size // page, 0)

    def log(self, *lines):
        for line in lines:
            self._waiting.append(f"4,{self.sequence},{uptime() * 1e6:.0f},-;{line}\n".encode())
            self.sequence += 1
        while self._waiting:
            if self._write(self._waiting[0]):
                self._waiting.popleft()
            elif len(self._waiting) > self._most_waiting:
                self._drop_oldest()
            else:
                return

    def close(self):
        os.close(self.descriptor)

    def _write(self, record):
        try:
            return os.write(self.descriptor, record)
        except BlockingIOError:
            return 0

    def _drop_oldest(self):
        try:
            os.read(self.descriptor, 8192)
        except BlockingIOError:  # the reader has emptied the FIFO meanwhile
            return
        self.overwritten += 1
