"""A deadline for reading the kubelet's directories, the cgroups and the process list."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from probes.slow_reads import start_thread

DEADLINE = 2.0

T = TypeVar("T")

_overdue: dict[Hashable, Future[Any]] = {}


def in_time(key: Hashable, read: Callable[[], T]) -> T | None:
    """Runs `read` in a thread, and returns None if it misses the deadline.

    While that read is stuck, calls with the same key return None without starting another.
    """
    if (earlier := _overdue.get(key)) and not earlier.done():
        return None
    future = start_thread(read)
    if wait([future], DEADLINE).done:
        return future.result()
    _overdue[key] = future
    return None
