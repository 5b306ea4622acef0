"""Follows the kernel log from the start of this boot, and never counts a record twice."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Iterable
from itertools import islice

from msgspec.structs import replace

from agent.concurrency.tasks import wait_for_event
from agent.persistence.memory import LogCursor, uptime
from agent.state import LogBatch
from probes.fault_table import Action, Rule
from probes.globs import matches
from probes.incidents import Incident, IncidentMatcher, Minor
from probes.kernel_log import BLOCK_RECORDS, KernelLog
from probes.pci import PciAddress
from probes.profile import Profile
from probes.root import HostRoot

# The cursor is stored with each incident. Without one, only after this many records and this many seconds.
_STORE_RECORDS = 500
_STORE_SECONDS = 60.0
# The most pairs of address and code that may wait for `take`. Fatal codes have as much room again.
_MOST_KEYS = 4096
# Seconds between two calls of `on_incident`, each of which costs a decision and a write of the state file.
_NEW_SPACING = 0.1
_REPEAT_SPACING = 1.0
_GATHER_SECONDS = 0.005  # so that a flood does not wake the event loop for each record
_SNAPSHOT_POLL = 1.0

_Key = tuple[PciAddress | Minor, str, Action]


class LogFollower:
    def __init__(self, host: HostRoot, profiles: Iterable[Profile], cursor: LogCursor) -> None:
        profiles = tuple(profiles)
        self._log = KernelLog(host)
        self._live = host.live
        self._matcher = IncidentMatcher(profiles)
        severities = (entry for profile in profiles for entry in profile.health.severities.items())
        self._fatal = [code for code, severity in severities if severity == "fatal"]
        self._stored = cursor
        self._stored_at = -math.inf
        self._next, self._lost = cursor.next, cursor.lost
        self._incidents: dict[tuple[int, _Key], Incident] = {}
        self._recoveries = 0
        self._seen: set[_Key] = set()
        self._urgent = False  # an incident waits whose address and code were not seen before

    def close(self) -> None:
        self._log.close()

    def read(self, limit: int | None = None, now: float | None = None) -> bool:
        """Reads up to `limit` records, and returns whether there may be more.

        Give `now` for fresh records: the log's own clock drifts from ours.
        """
        count = 0
        for record in islice(self._log.new_records(), limit):
            count += 1
            if record.sequence < self._next:
                continue
            self._lost += record.sequence - self._next
            self._next = record.sequence + 1
            for incident in self._matcher.incidents(record):
                self._fold(incident, incident.at if now is None else now)
        return count == limit

    def _fold(self, incident: Incident, at: float) -> None:
        key = incident.address, incident.code, (rule := incident.rule).action
        # A recovery ends earlier faults but not later ones, so incidents are never merged across one.
        if rule.ends and next(reversed(self._incidents), None) != (self._recoveries, key):
            self._recoveries += 1
        slot = self._recoveries, key
        if before := self._incidents.get(slot):
            self._incidents[slot] = replace(before, at=at, count=before.count + 1)
        elif len(self._incidents) < _MOST_KEYS * (2 if self._is_fatal(incident.code, rule) else 1):
            self._incidents[slot] = replace(incident, at=at)
            if key not in self._seen:
                if len(self._seen) >= _MOST_KEYS:
                    self._seen.clear()
                self._seen.add(key)
                self._urgent = True
        else:
            self._lost += 1

    def _is_fatal(self, code: str, rule: Rule) -> bool:
        return rule.severity == "fatal" or matches(code, self._fatal)

    def take(self) -> LogBatch:
        incidents = tuple(self._incidents.values())
        self._incidents, self._urgent = {}, False
        moved = self._next - self._stored.next >= _STORE_RECORDS or self._lost != self._stored.lost
        first_loss = self._lost > 0 and self._stored.lost == 0
        if incidents or first_loss or (moved and uptime() >= self._stored_at + _STORE_SECONDS):
            self._stored, self._stored_at = LogCursor(self._next, self._lost), uptime()
        return LogBatch(incidents, self._stored, self._log.readable)

    async def run(self, on_incident: Callable[[], None]) -> None:
        """Follows the log, and rate-limits `on_incident`.

        Reading never pauses for that limit, because the kernel would overwrite the unread records.
        """
        called_at = -math.inf
        try:
            while True:
                before, now = self._next, uptime()
                more = self.read(BLOCK_RECORDS, now)
                due = called_at + (_NEW_SPACING if self._urgent else _REPEAT_SPACING)
                if self._incidents and now >= due:
                    called_at, self._urgent = now, False
                    on_incident()
                if more or self._next != before:
                    await asyncio.sleep(0 if more else _GATHER_SECONDS)
                else:
                    await self._wait_for_records(due - now if self._incidents and now < due else None)
        finally:
            self.close()

    async def _wait_for_records(self, seconds: float | None) -> None:
        loop, readable, descriptor = asyncio.get_running_loop(), asyncio.Event(), self._log.descriptor
        if descriptor is None:  # a live log that could not be opened is not tried again
            await wait_for_event(readable, seconds if self._live else _SNAPSHOT_POLL)
            return
        loop.add_reader(descriptor, readable.set)
        try:
            await wait_for_event(readable, seconds)
        finally:
            loop.remove_reader(descriptor)
