"""Reads cards through a vendor's command-line tool."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

from agent.telemetry.library import SourceError
from modules.command import run
from probes.readings import Readings, unchecked
from probes.root import HostRoot
from probes.vendors.failure import PackageError


@contextmanager
def _as_source_error() -> Iterator[None]:
    try:
        yield
    except PackageError as error:
        raise SourceError("library-failed", str(error)) from None


class Tool:
    """One installed version of the tool. It reads all cards in one run, or one run each if that fails."""

    def __init__(self, host: HostRoot, source: ModuleType, program: str, stamp: str) -> None:
        self.stamp = stamp
        self._host = host
        self._source = source
        self._program = program
        self._foreign: bool | None = None
        self._query = 0  # the first of the source's queries that this release understands
        self._separately = False

    async def is_foreign(self, deadline: float) -> bool:
        """Whether the program is known to be another vendor's tool of the same name."""
        if self._foreign is None and not self._separately:
            page = await run(self._host, [self._program], deadline, dies_with_us=True)
            with _as_source_error():
                is_ours = self._source.BANNER in page.output
            if is_ours or page.status == 0:
                self._foreign = not is_ours
            self._separately = page.status != 0  # that page shows every card, so one bad card can fail it
        return bool(self._foreign)

    async def read(self, addresses: Sequence[str], count: int, deadline: float) -> dict[str, Readings]:
        """Reads the cards, of which the driver has `count`. Raises SourceError if none was answered."""
        answers = [] if self._separately else [await self._select((), deadline)]
        if not answers or (count > 1 and isinstance(answers[0], SourceError)):
            with _as_source_error():
                selections = [self._source.only(index) for index in range(count)]
            answers = await asyncio.gather(*(self._select(each, deadline) for each in selections))
        errors = [each for each in answers if isinstance(each, SourceError)]
        devices = {at: card for each in answers if isinstance(each, dict) for at, card in each.items()}
        self._separately = bool(errors and devices)
        if errors and not devices:
            raise errors[0]
        why = str(errors[0]) if errors else "its output has no such card"
        return {address: unchecked(self._program, why) for address in addresses} | devices

    async def _select(self, cards: Sequence[str], deadline: float) -> dict[str, Readings] | SourceError:
        try:
            return await self._run_queries(cards, deadline)
        except PackageError as error:
            return SourceError("library-failed", str(error))

    async def _run_queries(self, cards: Sequence[str], deadline: float) -> dict[str, Readings] | SourceError:
        for query in range(self._query, len(self._source.QUERIES)):
            command = self._program, *self._source.QUERIES[query], *cards
            completed = await run(self._host, command, deadline, dies_with_us=True)
            if completed.timed_out:
                return SourceError("library-hung", f"{self._program} did not answer in {deadline:g} s")
            devices: dict[str, Readings] = self._source.parse(completed.output)
            if devices:
                self._query = query
                return devices
        how = completed.output[:200] or f"exit status {completed.status}"
        return SourceError("library-failed", f"{self._program} listed no device: {how}")
