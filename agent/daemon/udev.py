"""Kernel uevents, as hints to read again. A lost event only delays the change until the next scan."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from agent.concurrency.threads import in_thread

log = logging.getLogger(__name__)

_RETRY = 60.0
_AFTER_OVERFLOW = 0.1
_BUFFER_BYTES = 4 << 20
_BATCH = 500
# Pods coming and going cause these by the thousand. It is a deny list because the name of MOFFETT's subsystem
# is not public.
_NOISE = frozenset({"net", "queues", "block", "bdi", "slab", "cgroup", "cpu", "memory", "power_supply"})


def _open_monitor() -> Any:
    import pyudev

    # The kernel's own events need no udevd, and reach a container that is in the host's network namespace.
    monitor = pyudev.Monitor.from_netlink(pyudev.Context(), source="kernel")
    with suppress(OSError):  # only root may enlarge it
        monitor.set_receive_buffer_size(_BUFFER_BYTES)
    monitor.start()
    return monitor


class KernelEvents:
    def __init__(
        self,
        on_event: Callable[[], None],
        open_monitor: Callable[[], Any] = _open_monitor,
        on_devices: Callable[[Collection[str]], None] | None = None,
    ) -> None:
        """`on_devices` is given the events' sysfs paths. `on_event` is for when some may have been missed."""
        self.listening = False
        self._on_event = on_event
        self._on_devices = on_devices or (lambda _: on_event())
        self._open_monitor = open_monitor

    async def run(self) -> None:
        reported = False
        while True:
            try:
                monitor = await in_thread(self._open_monitor)
            except (ImportError, OSError) as error:
                if not reported:
                    log.warning("no kernel events (%s); rescanning on a timer instead", error)
                reported = True
                self._on_event()
                await asyncio.sleep(_RETRY)
                continue
            # After an overflow pyudev raises for ever, so a new monitor takes over.
            with suppress(OSError):
                await self._listen(monitor)
            await asyncio.sleep(_AFTER_OVERFLOW)

    async def _listen(self, monitor: Any) -> None:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(monitor.fileno(), readable.set)
        self.listening = True
        self._on_event()  # for whatever happened before we listened
        try:
            while True:
                await readable.wait()
                readable.clear()
                devices = islice(iter(partial(monitor.poll, 0), None), _BATCH)
                if paths := {device.device_path for device in devices if device.subsystem not in _NOISE}:
                    self._on_devices(paths)
        finally:
            self.listening = False
            loop.remove_reader(monitor.fileno())
