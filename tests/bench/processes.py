"""What a process and its children cost."""

import ctypes
import re
import time
from collections import Counter
from pathlib import Path

_MAPPING = re.compile(r"(?ms)^\S+-\S+ \S+ (\S+) (\S+ \d+).*?^Rss: +(\d+).*?^Anonymous: +(\d+)")


def family(pid):
    """The process and all below it."""
    parents = {}
    for status in Path("/proc").glob("[0-9]*/status"):
        try:
            parents[int(status.parent.name)] = int(re.search(r"PPid:\s+(\d+)", status.read_text())[1])
        except OSError:  # it has ended
            continue
    found = [pid]
    for each in found:
        found += [child for child, parent in parents.items() if parent == each]
    return found


def pss(pid):
    """MiB, as if no other program ran.

    The kernel's own figure would shrink with every other Python that maps the same libraries, such as
    this one. So a page of a file counts in full, once for the whole family.
    """
    anonymous, files = 0, Counter()
    for each in family(pid):
        own = Counter()
        for offset, file, resident, private in _MAPPING.findall(Path(f"/proc/{each}/smaps").read_text()):
            anonymous += int(private)
            own[file, offset] += int(resident) - int(private)
        files |= own
    return (anonymous + files.total()) / 1024


def kernel_pss(pid):
    """MiB, as the kernel counts it: a page that several processes map is divided among them."""
    rollups = (Path(f"/proc/{each}/smaps_rollup").read_text() for each in family(pid))
    return sum(int(re.search(r"(?m)^Pss: +(\d+)", text)[1]) for text in rollups) / 1024


def cpu_seconds(pid):
    """Of every thread that the family's processes have had. /proc has it only to 10 ms."""
    seconds, clock = 0.0, ctypes.c_int()
    for each in family(pid):
        assert ctypes.CDLL(None).clock_getcpuclockid(each, ctypes.byref(clock)) == 0
        seconds += time.clock_gettime(clock.value)
    return seconds
