"""The agent's side of a library worker."""

from __future__ import annotations

import asyncio
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

import probes
from modules.child import Child
from probes.readings import Readings

_ANSWER_BYTES = 1 << 20
_CRASHING_SECONDS = 1.0


class SourceError(Exception):
    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class _Answer(Struct):
    devices: dict[str, Readings] = {}
    error: str | None = None


class LibraryWorker:
    """At most one process, even if the last one is stuck in a driver and cannot be killed."""

    def __init__(self, source: str) -> None:
        self._source = source
        self.started_at = 0.0
        self._child: Child | None = None
        self._channel: socket.socket | None = None  # its stdin and stdout; None once it has been killed
        self._serves: object = None  # what it was started for

    @property
    def running(self) -> bool:
        return self._child is not None

    async def read(
        self, root: str, path: str, addresses: Sequence[str], deadline: float
    ) -> dict[str, Readings]:
        # A library lists the devices once, when it is initialised.
        wanted = root, path, tuple(addresses)
        if self._serves != wanted:
            await self.stop()
            if self._child:
                raise SourceError("library-hung", f"{path} is still stuck, in process {self._child.pid}")
            self._start(root, path)
            self._serves, self.started_at = wanted, time.monotonic()
        assert self._child
        assert self._channel
        child = self._child
        asking = asyncio.create_task(_ask(self._channel, " ".join(addresses).encode() + b"\n"))
        try:
            await asyncio.wait([asking], timeout=deadline)
        finally:
            if hung := asking.cancel():
                await asyncio.wait([asking])  # the loop must forget the channel before it is closed
        if hung:
            await self.stop()
            raise SourceError("library-hung", f"{path} did not answer in {deadline:g} s")
        with suppress(ValueError, msgspec.DecodeError):
            if (answer := msgspec.json.decode(asking.result(), type=_Answer)).error is None:
                return answer.devices
            await self.stop()
            raise SourceError("library-failed", answer.error)
        status = await child.wait(_CRASHING_SECONDS) or 0
        await self.stop()
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        raise SourceError("library-crashed", f"{path} crashed its worker ({how})")

    async def stop(self) -> None:
        """An open library keeps its driver in use."""
        if self._channel:
            self._channel.close()
        self._channel = self._serves = None
        if self._child and await self._child.stop() is not None:
            self._child = None

    def _start(self, root: str, path: str) -> None:
        self._channel, theirs = socket.socketpair()
        self._channel.setblocking(False)
        with theirs:
            self._child = Child(
                [sys.executable, "-m", "probes.readings.worker", self._source, root, path],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,
                dies_with_us=True,
                cwd=Path(probes.__file__).parents[1],  # `-m` looks here first
            )


async def _ask(channel: socket.socket, request: bytes) -> bytes:
    """A line, or as much of it as came before the worker ended."""
    loop, answer = asyncio.get_running_loop(), b""
    with suppress(ConnectionError):
        await loop.sock_sendall(channel, request)
        while not answer.endswith(b"\n") and len(answer) < _ANSWER_BYTES:
            if not (piece := await loop.sock_recv(channel, 64 << 10)):
                break
            answer += piece
    return answer
