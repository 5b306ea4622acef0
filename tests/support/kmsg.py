"""A stand-in for /dev/kmsg on a made-up live host."""

import fcntl
import os

from agent.memory import uptime


class Kmsg:
    """A FIFO in packet mode: a read gives one record, and a full buffer drops the oldest.

    Unlike the real one it cannot seek, and a record goes to one reader only.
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
        fcntl.fcntl(self.descriptor, fcntl.F_SETPIPE_SZ, records * os.sysconf("SC_PAGE_SIZE"))

    def log(self, *lines):
        for line in lines:
            record = f"4,{self.sequence},{uptime() * 1e6:.0f},-;{line}\n".encode()
            self.sequence += 1
            while not self._write(record):
                self._drop_oldest()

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
        except BlockingIOError:  # the reader has emptied it meanwhile
            return
        self.overwritten += 1
