"""Kernel events, as hints to look again. Losing one costs time and nothing else."""

from __future__ import annotations

import asyncio
import errno
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

log = logging.getLogger(__name__)

_RETRY = 60.0
_BUFFER_BYTES = 4 << 20
_BATCH = 500
# Pods coming and going make these by the thousand. MOFFETT's subsystem has no public name to allow.
_NOISE = frozenset({"net", "queues", "block", "bdi", "slab", "cgroup", "cpu", "memory", "power_supply"})


def _open_monitor() -> Any:
    import pyudev

    # The kernel's own events need no udevd, and reach a container that is in the host's network namespace.
    monitor = pyudev.Monitor.from_netlink(pyudev.Context(), source="kernel")
    with suppress(OSError):  # only root may
        monitor.set_receive_buffer_size(_BUFFER_BYTES)
    monitor.start()
    return monitor


class KernelEvents:
    def __init__(self, on_event: Callable[[], None], open_monitor: Callable[[], Any] = _open_monitor) -> None:
        self.listening = False
        self._on_event = on_event
        self._open_monitor = open_monitor

    async def run(self) -> None:
        reported = False
        while True:
            try:
                await self._listen(await asyncio.to_thread(self._open_monitor))
            except (ImportError, OSError) as error:
                if not reported:
                    log.warning("no kernel events (%s); rescanning on a timer instead", error)
                reported = True
            self._on_event()
            await asyncio.sleep(_RETRY)

    async def _listen(self, monitor: Any) -> None:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(monitor.fileno(), readable.set)
        self.listening = True
        self._on_event()  # for whatever happened before we listened
        try:
            while True:
                await readable.wait()
                readable.clear()
                if _drain(monitor):
                    self._on_event()
        finally:
            self.listening = False
            loop.remove_reader(monitor.fileno())


def _drain(monitor: Any) -> bool:
    """Whether anything happened that is worth a look."""
    relevant = False
    for _ in range(_BATCH):
        try:
            # Not poll(), which raises on an overflow without clearing it.
            device = monitor._receive_device()
        except OSError as error:
            if error.errno != errno.ENOBUFS:
                raise
            relevant = True
            continue
        if device is None:
            break
        relevant |= device.subsystem not in _NOISE
    return relevant
