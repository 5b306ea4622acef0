"""Reads sysfs and procfs through a helper process, with a deadline.

Such a read can wait for a driver's lock, and no signal ends that wait. A process cannot exit while one of
its threads is stuck there: it keeps its locks and sockets, and its parent waits for it. So the helper waits
in our place, and it holds nothing of ours.
"""

from __future__ import annotations

import atexit
import marshal
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

DEADLINE = 2.0
_START_DEADLINE = 20.0
_BATCH = 64  # files to one deadline
_IDLE_CONNECTIONS = 2
_SCRIPT = os.path.join(os.path.dirname(__file__), "helper.py")

Content = bytes | int  # or an errno

on_stuck: Callable[[int], None] | None = None  # called with the helper's process id at its first stuck read


class NoAnswerError(Exception):
    def __init__(self, path: str, failure: str | None = None) -> None:
        """With a `failure`, the read ended with that error. Without one it has not ended."""
        super().__init__(f"{path} does not answer")
        self.path = path
        self.failure = failure


class _Connection:
    """A socket to the helper, which serves each with a thread of its own."""

    def __init__(self, control: socket.socket) -> None:
        self._socket, theirs = socket.socketpair()
        self._replies = self._socket.makefile("rb")
        with theirs:
            socket.send_fds(control, [b"."], [theirs.fileno()])

    def ask(self, request: bytes, deadline: float) -> list[Content] | str:
        if self._socket.gettimeout() != deadline:
            self._socket.settimeout(deadline)
        self._socket.sendall(request)
        reply: list[Content] | str = marshal.load(self._replies)
        return reply

    def close(self) -> None:
        self._replies.close()
        self._socket.close()


class _Helper:
    def __init__(self) -> None:
        self._control, theirs = socket.socketpair()
        self._idle: list[_Connection] = []
        self._lock = threading.Lock()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", _SCRIPT, str(DEADLINE / 2)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )
        self._control.settimeout(_START_DEADLINE)
        self._started = self._stuck = False

    def wait(self) -> None:
        """Waits for the helper to start, which on a busy machine can take longer than a read's deadline."""
        with self._lock, suppress(OSError):  # the first request will show any failure
            started, self._started = self._started, True
            if not started:
                self._control.recv(1)

    def ask(self, request: bytes, deadline: float) -> list[Content] | str:
        """The files' contents, or the path at which an earlier request for them is still waiting."""
        self.wait()
        with self._lock:
            connection = self._idle.pop() if self._idle else _Connection(self._control)
        try:
            reply = connection.ask(request, deadline)
        except BaseException:
            connection.close()
            raise
        with self._lock:
            self._idle.append(connection)
            if len(self._idle) > _IDLE_CONNECTIONS:
                self._idle.pop(0).close()
        if isinstance(reply, str):
            self._note_stuck()
        return reply

    def end(self) -> None:
        self._process.kill()
        with self._lock:
            self._control.close()
            while self._idle:
                self._idle.pop().close()
        try:
            self._process.wait(0.1)
        except subprocess.TimeoutExpired:  # a helper with a stuck thread exits only when that read returns
            self._note_stuck()

    def _note_stuck(self) -> None:
        if on_stuck and not self._stuck:
            self._stuck = True
            on_stuck(self._process.pid)


_helper: _Helper | None = None
_replacing = threading.Lock()


def start(*, wait: bool) -> None:
    """Starts the helper early. The first read would otherwise start it."""
    with suppress(OSError):
        helper = _current(instead_of=None)
        if wait:
            helper.wait()


def read_files(paths: Sequence[str], limit: int, deadline: float = DEADLINE) -> list[Content]:
    """Up to `limit` bytes of each file. Raises NoAnswerError, at once if the same read is still stuck."""
    batches = (tuple(paths[start : start + _BATCH]) for start in range(0, len(paths), _BATCH))
    return [content for batch in batches for content in _read_batch(batch, limit, deadline)]


def _read_batch(paths: tuple[str, ...], limit: int, deadline: float) -> list[Content]:
    request, broken = marshal.dumps((paths, limit)), None
    for _ in range(2):  # retry once with a new helper, in case this one was killed or frozen
        with suppress(OSError, EOFError):
            helper = broken = _current(instead_of=broken)
            try:
                reply = helper.ask(request, deadline)
            except TimeoutError:
                reply = helper.ask(request, DEADLINE)  # a repeated request returns the path that is stuck
            if isinstance(reply, str):
                raise NoAnswerError(reply)
            return reply
    raise NoAnswerError(paths[0])


def _current(instead_of: _Helper | None) -> _Helper:
    global _helper
    with _replacing:
        if _helper and _helper is instead_of:
            _end()
        _helper = _helper or _Helper()
        return _helper


@atexit.register
def _end() -> None:
    global _helper
    if _helper:
        _helper.end()
    _helper = None
