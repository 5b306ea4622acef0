"""Files that do not answer."""

import fcntl
import os
import signal
import threading
from contextlib import contextmanager

from probes import slow_reads


@contextmanager
def blocked(host, *paths):
    """Opening one waits until the block ends, as behind a driver's lock. The kernel allows that for 45 s."""
    descriptors = []
    try:
        for path in paths:
            if not (file := host.root / path.lstrip("/")).exists():
                host.write(path)
            descriptors.append(_lease(file))
        yield
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _lease(file):
    descriptor = os.open(file, os.O_RDWR)
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # unlike SIGIO, it is ignored
    while True:
        try:
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            return descriptor
        except BlockingIOError:  # an agent is reading it
            continue


def busy_threads():
    """This process's threads, less those that are kept for the next work."""
    return threading.active_count() - len(slow_reads._idle)
