"""Runs a vendor's library in a worker process, and reads cards through it."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress

import msgspec
from msgspec import Struct

from modules.channel import DYING_SECONDS, OUTPUT_LINES, Channel, describe_end, start_worker, within
from modules.child import Child
from modules.reasons import Reason
from probes.readings import Readings, unchecked

_PATIENCE = 2.0  # seconds for which one card may keep the next waiting
_LEFT_OUT_SECONDS = 300.0
_CALL = "the library"


class SourceError(Exception):
    def __init__(self, reason: Reason, message: str, evidence: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.reason = reason
        self.evidence = evidence


class _Answer(Struct):
    request: int = 0
    card: str | None = None
    readings: Readings | None = None
    stuck: bool = False
    error: str | None = None


class _Progress(Struct):
    """What the worker has answered so far in one request."""

    devices: dict[str, Readings] = {}
    asked: list[str] = []  # cards that the worker has begun and not answered
    stuck: set[str] = set()  # cards that have been stuck since an earlier request
    error: str | None = None
    complete: bool = False


class _Crash(Struct):
    how: str
    left_out_until: float


class LibraryWorker:
    """Keeps at most one worker process, even if the last one is stuck in a driver and cannot be killed."""

    def __init__(self, source: str) -> None:
        self._source = source
        self.started_at = 0.0
        self.stuck = False  # the worker hangs on some card, but still answers for others
        self.output: tuple[str, ...] = ()  # the last lines that it printed
        self._child: Child | None = None
        self._channel: Channel | None = None  # None once it has been killed
        self._serves: object = None  # the root, library and cards that the worker was started for
        self._requests = 0
        self._crashes: dict[str, _Crash] = {}  # by the card that was being read

    @property
    def running(self) -> bool:
        return self._child is not None

    async def read(
        self, root: str, path: str, addresses: Sequence[str], deadline: float
    ) -> dict[str, Readings]:
        """Reads the cards, marking as unchecked any on which the library hangs or crashes.

        Raises SourceError if no card was answered.
        """
        # A library lists the devices once, when it is initialised.
        if self._serves != (wanted := (root, path, tuple(addresses))):
            await self.stop()
            self._serves = wanted
        began, crashes = time.monotonic(), self._crashes
        # After one crash a card is asked last. After the next it is left out for a while.
        left_out = {card for card, crash in crashes.items() if began < crash.left_out_until}
        due = sorted((card for card in addresses if card not in left_out), key=crashes.__contains__)
        devices: dict[str, Readings] = {}
        while True:
            progress = _Progress()
            error = await self._ask(root, path, due, progress, began, deadline)
            devices |= progress.devices
            if error is None or error.reason != "library-crashed" or not progress.asked:
                break
            culprit = progress.asked[-1]
            # The crash can be blamed on this card only if another card has answered.
            again = culprit in crashes and bool(devices)
            crashes[culprit] = _Crash(str(error), began + _LEFT_OUT_SECONDS * again)
            if not (due := [card for card in due if card != culprit and card not in devices]):
                break
        if error and not devices:
            await self.stop()
            raise SourceError(error.reason, str(error), self.output)
        self.stuck = error is not None and self._channel is not None
        self._crashes = {card: crash for card, crash in crashes.items() if card not in devices}
        return {
            card: devices.get(card) or unchecked(_CALL, crashes[card].how if card in crashes else str(error))
            for card in addresses
        }

    async def stop(self) -> None:
        """Ends the worker, whose open library would keep the driver in use."""
        self._serves, self._crashes = None, {}
        await self._end()

    async def _ask(
        self, root: str, path: str, cards: list[str], progress: _Progress, began: float, deadline: float
    ) -> SourceError | None:
        """Sends one request and returns any error. A hung worker is kept, as it may serve other cards."""
        if self._channel is None:
            await self._end()
            if self._child:
                return SourceError("library-hung", f"{path} is still stuck, in process {self._child.pid}")
            self._start(root, path)
        assert self._child
        assert self._channel
        self._requests += 1
        patience = min(_PATIENCE, deadline / 2 / max(len(cards), 1))
        exchange, hung = _follow(self._channel, self._requests, patience, cards, progress), False
        try:
            await within(began + deadline - time.monotonic(), exchange)
        except TimeoutError:
            hung = True
        self._keep_output()
        if hung or (progress.complete and progress.stuck):
            return SourceError("library-hung", f"{path} did not answer in {deadline:g} s")
        if progress.complete:
            return None
        if progress.error is not None:
            await self._end()
            return SourceError("library-failed", progress.error)
        status = await self._child.wait(DYING_SECONDS) or 0
        self._keep_output()
        await self._end()
        return SourceError("library-crashed", f"{path} crashed its worker ({describe_end(status)})")

    def _keep_output(self) -> None:
        assert self._channel
        self.output = tuple(dict.fromkeys((*self.output, *self._channel.printed())))[-OUTPUT_LINES:]

    async def _end(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = None
        if self._child and await self._child.stop() is not None:
            self._child = None

    def _start(self, root: str, path: str) -> None:
        if not self._crashes:  # after a crash, keep the output that explains it
            self.output = ()
        self._child, self._channel = start_worker("probes.readings.worker", self._source, root, path)
        self.started_at = time.monotonic()


async def _follow(
    channel: Channel, request: int, patience: float, cards: list[str], progress: _Progress
) -> None:
    """Sends a request and fills `progress` until all cards answer, or the worker ends or sends garbage."""
    with suppress(ConnectionError, ValueError, msgspec.DecodeError):
        await channel.send(" ".join((str(request), str(patience), *cards)))
        while not progress.complete:
            answer = msgspec.json.decode(await channel.line(), type=_Answer)
            if answer.error is not None:
                progress.error = answer.error
                return
            if answer.request != request:  # a late answer to an earlier request
                continue
            if answer.card and answer.readings:
                progress.devices[answer.card] = answer.readings
                progress.asked.remove(answer.card)
            elif answer.card and answer.stuck:
                progress.stuck.add(answer.card)
            elif answer.card:
                progress.asked.append(answer.card)
            progress.complete = set(cards) <= {*progress.devices, *progress.stuck}
