"""Wakes the loop, and records how much of the host its next cycle has to read."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterable

from agent.concurrency.tasks import wait_for_event

_SPACING = 0.02  # folds a burst of events into one scan
_MOST_PATHS = 256


class Wakeups:
    def __init__(self) -> None:
        self._event = asyncio.Event()
        self._paths: set[str] | None = None

    def decide(self) -> None:
        """Asks for a cycle that rereads nothing, as after a change in the kubelet or the kernel log."""
        self._event.set()

    def reread(self, paths: Iterable[str]) -> None:
        """Asks for a cycle that rereads the devices at these sysfs paths."""
        if self._paths is not None:
            self._paths.update(paths)
            self._paths = self._paths if len(self._paths) <= _MOST_PATHS else None
        self._event.set()

    def rescan(self) -> None:
        self._paths = None
        self._event.set()

    def take(self) -> set[str] | None:
        """Returns and clears the devices to read again. None means the whole host."""
        paths, self._paths = self._paths, set()
        self._event.clear()
        return paths

    async def wait(self, rescan_at: float) -> None:
        if self._paths != set():  # an event arrived during the last scan
            await asyncio.sleep(_SPACING)
        await wait_for_event(self._event, max(rescan_at - time.monotonic(), 0.0))
        if time.monotonic() >= rescan_at - 0.001:
            self.rescan()
