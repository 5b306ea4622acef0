"""Why the loop is to run again, which says how much of the host it has to read."""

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
        """Something other than the host has changed, such as the kubelet or the kernel's log."""
        self._event.set()

    def reread(self, paths: Iterable[str]) -> None:
        """The kernel has named these devices."""
        if self._paths is not None:
            self._paths.update(paths)
            self._paths = self._paths if len(self._paths) <= _MOST_PATHS else None
        self._event.set()

    def rescan(self) -> None:
        self._paths = None
        self._event.set()

    def take(self) -> set[str] | None:
        """The devices to read again. None is the whole host."""
        paths, self._paths = self._paths, set()
        self._event.clear()
        return paths

    async def wait(self, rescan_at: float) -> None:
        if self._paths != set():  # it came during the last scan
            await asyncio.sleep(_SPACING)
        await wait_for_event(self._event, max(rescan_at - time.monotonic(), 0.0))
        if time.monotonic() >= rescan_at - 0.001:
            self.rescan()
