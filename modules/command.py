"""The one way to run a program of the host: no shell, a deadline, and inside the host's root."""

from __future__ import annotations

import asyncio
import os
import shutil
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from tempfile import TemporaryFile
from typing import BinaryIO

from msgspec import Struct

from probes.root import HostRoot

_PATH = "/usr/sbin:/sbin:/usr/bin:/bin:/usr/local/sbin:/usr/local/bin:/run/current-system/sw/bin"
_ENVIRONMENT = {
    "PATH": _PATH,
    "LC_ALL": "C",  # errors are parsed
    "SYSTEMD_IGNORE_CHROOT": "1",  # from a pod we come by chroot, where systemctl may do nothing and succeed
}
_OUTPUT_BYTES = 64 << 10
_DYING_SECONDS = 1.0

# Commands whose process could not be killed. Running one again would only add another.
_stuck: dict[tuple[str, ...], asyncio.subprocess.Process] = {}


class Completed(Struct, frozen=True):
    status: int | None  # negative for a signal; None if it could not start or passed its deadline
    output: str
    timed_out: bool = False


def find_program(root: HostRoot, name: str) -> str | None:
    return next((path for base in _PATH.split(":") if root.exists(path := f"{base}/{name}")), None)


async def run(root: HostRoot, command: Sequence[str], deadline: float) -> Completed:
    if not root.live:
        raise PermissionError(f"{root.directory} is a snapshot, in which nothing is executed")
    if root.directory != "/":
        # By exec, not preexec_fn: Python between fork and exec can deadlock on gRPC's threads.
        command = [shutil.which("chroot", path=_PATH) or "chroot", root.directory, *command]
    if (earlier := _stuck.pop(tuple(command), None)) and earlier.returncode is None:
        _stuck[tuple(command)] = earlier
        return Completed(None, f"process {earlier.pid} is still stuck", timed_out=True)
    try:
        # A pipe would stay open for as long as a daemon that the program starts.
        with _scratch_file() as output:
            process = await asyncio.create_subprocess_exec(
                *command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=_ENVIRONMENT,
                start_new_session=True,
            )
            status = await _wait(process, deadline)
            if process.returncode is None:
                _stuck[tuple(command)] = process
            text = os.pread(output.fileno(), _OUTPUT_BYTES, 0).decode(errors="replace").strip()
    except OSError as error:
        return Completed(None, f"{command[0]}: {error.strerror}")
    return Completed(status, text, timed_out=status is None)


def _scratch_file() -> BinaryIO:
    try:
        return open(os.memfd_create("output"), "r+b")  # works on a full disk
    except (AttributeError, OSError):  # before Linux 3.17 or glibc 2.27
        return TemporaryFile()


async def _wait(process: asyncio.subprocess.Process, deadline: float) -> int | None:
    try:
        return await asyncio.wait_for(process.wait(), deadline)
    except asyncio.TimeoutError:
        return None
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            # A process stuck inside a driver cannot be killed, so it is not waited for long.
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(process.wait(), _DYING_SECONDS)
