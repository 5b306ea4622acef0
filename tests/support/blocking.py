"""Files whose reads block."""

import fcntl
import os
import signal
import threading
from contextlib import contextmanager

from probes import slow_reads


@contextmanager
def blocked(host, *paths):
    """Opening any of `paths` waits until the `with` block ends, as behind a driver's lock.

    This uses a file lease, which the kernel breaks after 45 s.
    """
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
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # unlike SIGIO, SIGURG is ignored by default
    while True:
        try:
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            return descriptor
        except BlockingIOError:  # an agent has the file open
            continue


def busy_threads():
    """Counts this process's threads, less the idle ones that `slow_reads` keeps for reuse."""
    return threading.active_count() - len(slow_reads._idle)
