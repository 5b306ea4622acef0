"""Notices a new kubelet at once, because after a reboot it rejects a pod whose devices are not listed yet."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from agent.concurrency.tasks import wait_for_event
from agent.kubelet.endpoint import identity_of
from agent.kubelet.inotify import DirectoryWatch
from agent.kubelet.scan import listener

_POLL = 0.5  # without inotify
_FAST_POLL = 0.01
_FAST_POLL_FOR = 60.0  # after the agent's start or a kubelet's end
_LISTENS_WITHIN = 4.0  # seconds after its socket's creation; listen() causes no inotify event


class Arrivals:
    def __init__(self, socket: Path, on_replaced: Callable[[], None]) -> None:
        self.socket = socket
        self.identity = identity_of(socket)
        self.since = time.monotonic()  # when this socket, or its absence, was noticed
        self._on_replaced = on_replaced
        self._expected_since = self.since
        self._wake = asyncio.Event()

    @property
    def current(self) -> bool:
        return identity_of(self.socket) == self.identity

    def check(self) -> None:
        """Polls for what inotify cannot report, such as a file system mounted over the directory."""
        if not self.current:
            self._wake.set()

    def expect(self) -> None:
        """Polls fast for a while if inotify is missing: the kubelet may have died and left its socket."""
        self._expected_since = time.monotonic()
        self._wake.set()

    async def run(self, meet: Callable[[], Awaitable[None]], *, met: bool) -> None:
        """Calls `meet` once for each kubelet, when it listens. `met` skips the one that is running now."""
        watch = DirectoryWatch(self.socket.parent, self._wake.set)
        try:
            while True:
                watched = watch.renew()
                if (identity := identity_of(self.socket)) != self.identity:
                    self.identity, self.since, met = identity, time.monotonic(), False
                    self._expected_since = self.since
                    self._on_replaced()
                if not met and listener(self.socket) is not None:
                    met = True
                    await meet()
                await wait_for_event(self._wake, self._pause(watched=watched, met=met))
        finally:
            watch.close()

    def _pause(self, *, watched: bool, met: bool) -> float | None:
        now = time.monotonic()
        pauses = []
        if self.identity and not met and now < self.since + _LISTENS_WITHIN:
            pauses.append(max((now - self.since) / 16, 0.001))
        if not watched:
            # A host that has never had a kubelet lacks the directory.
            expected = now < self._expected_since + _FAST_POLL_FOR and self.socket.parent.is_dir()
            # A kubelet that listens now may have started since the last check.
            awaited = expected and not (met and listener(self.socket) is not None and self.current)
            pauses.append(_FAST_POLL if awaited else _POLL)
        return min(pauses, default=None)
