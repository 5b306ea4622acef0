"""Scans PCIe routes. This is a scan's most expensive part, as it reads each bridge's configuration space."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from functools import partial

from probes.card_reads import CardReads
from probes.pci import PciAddress, PciFunction
from probes.pcie import Route, bridge_paths, read_bridge, read_endpoint, route_of
from probes.root import HostRoot

_LIFETIME = 55.0


class RouteScanner:
    """Reads each bridge as a separate part, so that a stuck one is not blamed on the cards below it."""

    def __init__(self, host: HostRoot) -> None:
        self._host = host
        self._read_for: set[PciFunction] = set()
        self._expires = 0.0

    def expire(self) -> None:
        self._expires = 0.0

    def scan(self, reads: CardReads, functions: Sequence[PciFunction]) -> dict[PciAddress, Route]:
        due = self._due(functions) if reads.only is None else set()
        paths = {each: bridge_paths(each.path) for each in functions}
        parts = {path: f"bridge {os.path.basename(path)}" for above in paths.values() for path in above}
        again = {parts[path] for each in due for path in paths[each]} | reads.slow.silences.keys()
        answers = reads.slow.gather(
            {part: partial(read_bridge, self._host, path) for path, part in parts.items()},
            skip=set(parts.values()) - again,
        )
        bridges = {path: answers[part] for path, part in parts.items() if part in answers}
        names = {each: str(each.address) for each in functions}
        ends = reads.gather(
            "link",
            {name: partial(read_endpoint, self._host, each) for each, name in names.items()},
            current={name for each, name in names.items() if each not in due},
        )
        return {
            each.address: route_of(each, paths[each], bridges, ends.get(names[each])) for each in functions
        }

    def _due(self, functions: Sequence[PciFunction]) -> set[PciFunction]:
        """The functions to read again: new or changed ones, or all once the cache has expired."""
        if time.monotonic() >= self._expires or not self._host.live:
            self._read_for, self._expires = set(), time.monotonic() + _LIFETIME
        before, self._read_for = self._read_for, set(functions)
        return self._read_for - before
