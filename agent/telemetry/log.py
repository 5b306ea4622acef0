"""Follows the kernel log from the start of this boot, and never counts a record twice."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from itertools import islice

from msgspec.structs import replace

from agent.memory import LogCursor, uptime
from agent.state import LogNews
from probes.incidents import Incident, IncidentMatcher
from probes.kernel_log import KernelLog
from probes.profile import Profile
from probes.root import HostRoot

_BATCH = 500  # then the event loop gets a turn
# The cursor is stored with each incident, and otherwise only this often: a kernel holds more records.
_STORE_EVERY = 500
_SPACING = 1.0


class LogFollower:
    def __init__(self, host: HostRoot, profiles: Iterable[Profile], cursor: LogCursor) -> None:
        self._log = KernelLog(host)
        self._live = host.live
        self._matcher = IncidentMatcher(profiles)
        self._stored = self._cursor = cursor
        self._incidents: list[Incident] = []

    def close(self) -> None:
        self._log.close()

    def read(self, limit: int | None = None, now: float | None = None) -> bool:
        """Whether there may be more. Give `now` for fresh records: the log's own clock drifts from ours."""
        records = list(islice(self._log.new_records(), limit))
        for record in records:
            if record.sequence < self._cursor.next:
                continue
            self._cursor = LogCursor(
                record.sequence + 1, self._cursor.lost + record.sequence - self._cursor.next
            )
            if incident := self._matcher.match(record):
                self._incidents.append(incident if now is None else replace(incident, at=now))
        return len(records) == limit

    def take(self) -> LogNews:
        incidents, self._incidents = tuple(self._incidents), []
        moved = (
            self._cursor.next - self._stored.next >= _STORE_EVERY or self._cursor.lost != self._stored.lost
        )
        if incidents or moved:
            self._stored = self._cursor
        return LogNews(incidents, self._stored, self._log.readable)

    async def run(self, on_incident: Callable[[], None]) -> None:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        try:
            while True:
                if self.read(_BATCH, uptime()):
                    await asyncio.sleep(0)
                    continue
                if self._incidents:
                    on_incident()
                descriptor = self._log.descriptor
                if descriptor is None and self._live:
                    await asyncio.Event().wait()  # it could not be opened, and is not tried again
                if self._incidents or descriptor is None:
                    await asyncio.sleep(_SPACING)  # a storm of errors makes one look a second
                    continue
                loop.add_reader(descriptor, readable.set)
                try:
                    await readable.wait()
                finally:
                    loop.remove_reader(descriptor)
                readable.clear()
        finally:
            self.close()
