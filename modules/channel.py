"""A line-based channel to a worker process that loads a vendor's library, and that library's stderr."""

from __future__ import annotations

import asyncio
import os
import signal
import socket
import sys
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Any, TypeVar

import msgspec

import probes
from modules.child import Child
from probes.text import safe_name

OUTPUT_LINES = 10
DYING_SECONDS = 1.0  # from the end of a worker's answers until its exit status is known
_ANSWER_BYTES = 1 << 20
_OUTPUT_BYTES, _LINE_BYTES = 64 << 10, 300

T = TypeVar("T")


class Channel:
    """A worker's stdin, stdout and stderr."""

    def __init__(self) -> None:
        self._socket, self.theirs = socket.socketpair()
        self._socket.setblocking(False)
        # Neither end blocks, so a library that prints more than the pipe holds loses lines and goes on.
        reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._stderr, self.their_stderr = FileIO(reader), FileIO(writer, "w")
        self._unread = b""

    async def ask(self, request: str, answer_type: type[T], seconds: float) -> T | None:
        """Returns the answer, or None if the worker ends or sends garbage. Raises TimeoutError."""

        async def exchange() -> T | None:
            with suppress(ConnectionError, ValueError, msgspec.DecodeError):
                await self.send(request)
                return msgspec.json.decode(await self.line(), type=answer_type)
            return None

        return await within(seconds, exchange())

    async def send(self, line: str) -> None:
        await asyncio.get_running_loop().sock_sendall(self._socket, f"{line}\n".encode())

    async def line(self) -> bytes:
        """Returns the next line, or the part of it that arrived before the worker ended."""
        while b"\n" not in self._unread and len(self._unread) < _ANSWER_BYTES:
            if not (piece := await asyncio.get_running_loop().sock_recv(self._socket, 64 << 10)):
                break
            self._unread += piece
        line, _, self._unread = self._unread.partition(b"\n")
        return line

    def printed(self) -> list[str]:
        """Returns the last lines of the worker's stderr since the previous call, shortened and sanitised."""
        lines = (self._stderr.read(_OUTPUT_BYTES) or b"").splitlines()[-OUTPUT_LINES:]
        cut = (line[:_LINE_BYTES].strip() for line in lines)
        return [safe_name(line.decode(errors="surrogateescape")) for line in cut if line]

    def close_theirs(self) -> None:
        self.theirs.close()
        self.their_stderr.close()

    def close(self) -> None:
        self.close_theirs()
        self._socket.close()
        self._stderr.close()


async def within(seconds: float, exchange: Coroutine[Any, Any, T]) -> T:
    """Runs an exchange over a channel. Raises TimeoutError, after which the channel may be closed at once."""
    task = asyncio.create_task(exchange)
    try:
        await asyncio.wait([task], timeout=seconds)
    finally:
        if hung := task.cancel():
            await asyncio.wait([task])  # asyncio must unregister the socket before it is closed
    if hung:
        raise TimeoutError
    return task.result()


def start_worker(module: str, *arguments: str, env: Mapping[str, str] | None = None) -> tuple[Child, Channel]:
    """Starts `python -m module` as a child that dies with this process."""
    channel = Channel()
    try:
        child = Child(
            [sys.executable, "-m", module, *arguments],
            stdin=channel.theirs.fileno(),
            stdout=channel.theirs.fileno(),
            stderr=channel.their_stderr.fileno(),
            dies_with_us=True,
            cwd=Path(probes.__file__).parents[1],  # `-m` looks here first
            env=env,
        )
    except OSError:
        channel.close()
        raise
    channel.close_theirs()
    return child, channel


def describe_end(status: int) -> str:
    """Describes the exit status or the signal of a worker that ended unexpectedly."""
    return str(signal.strsignal(-status)) if status < 0 else f"exit status {status}"
