"""A child process that inherits none of the agent's locks or sockets, and that need not be waited for.

asyncio's subprocesses are not used. They belong to one event loop, and an unkillable one either outlives its
loop with a traceback or keeps `asyncio.run` from returning.
"""

from __future__ import annotations

import asyncio
import fcntl
import math
import os
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

from modules.stuck import move_out
from probes.slow_reads import start_thread

_DYING_SECONDS = 1.0


class Child:
    """Runs in a session of its own, and has only the descriptors that it is given.

    With `dies_with_us` the kernel kills it and its process group when this process ends, in whatever way.
    """

    def __init__(
        self,
        command: Sequence[str],
        *,
        stdin: int,
        stdout: int,
        stderr: int,
        dies_with_us: bool,
        **options: Any,
    ) -> None:
        self._killed_at = math.inf
        with ExitStack() as stack:
            pipe = os.pipe() if dies_with_us else ()
            for end in pipe:
                stack.callback(os.close, end)
            # No preexec_fn: running Python between fork and exec can deadlock on gRPC's threads.
            self._process = subprocess.Popen(
                command,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                pass_fds=pipe[:1],
                start_new_session=True,
                **options,
            )
            self.pid = self._process.pid
            if pipe:
                _kill_when_writer_closes(pipe[0], self.pid)
            self._pipe = stack.pop_all()
        self._ended = start_thread(self._reap)

    @property
    def status(self) -> int | None:
        """The exit status: negative for a signal, and None while the process runs."""
        return self._ended.result() if self._ended.done() else None

    async def wait(self, seconds: float) -> int | None:
        if seconds > 0:
            ended = asyncio.wrap_future(self._ended)
            try:
                await asyncio.wait([ended], timeout=seconds)
            finally:
                ended.cancel()  # or a late exit would call into an event loop that has closed
        return self.status

    def kill(self) -> None:
        self._killed_at = min(self._killed_at, time.monotonic())
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)

    async def stop(self) -> int | None:
        """Kills the process, and returns its status, or None if it is stuck in a driver.

        A stuck process cannot be killed, so the wait is brief, and later calls do not wait again.
        """
        self.kill()
        try:
            return await self.wait(self._killed_at + _DYING_SECONDS - time.monotonic())
        finally:
            move_out(self.pid)

    def _reap(self) -> int:
        with self._pipe:
            return self._process.wait()


def _kill_when_writer_closes(reader: int, group: int) -> None:
    """Has the kernel send SIGKILL to `group` when the pipe's write end, which only we hold, closes.

    This is signal-driven I/O with SIGKILL as the signal. Unlike PR_SET_PDEATHSIG it follows our process, not
    one thread of it, and needs no help from the child.
    """
    fcntl.fcntl(reader, fcntl.F_SETSIG, signal.SIGKILL)
    with suppress(ProcessLookupError):
        fcntl.fcntl(reader, fcntl.F_SETOWN, -group)
    fcntl.fcntl(reader, fcntl.F_SETFL, os.O_ASYNC)
