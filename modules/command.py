"""The one way to run a program of the host: no shell, a deadline, and inside the host's root."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Sequence
from tempfile import TemporaryFile
from typing import BinaryIO

from msgspec import Struct

from modules.child import Child
from probes.root import HostRoot
from probes.text import safe_name, safe_text

_PATH = "/usr/sbin:/sbin:/usr/bin:/bin:/usr/local/sbin:/usr/local/bin:/run/current-system/sw/bin"
_ENVIRONMENT = {
    "PATH": _PATH,
    "LC_ALL": "C",  # errors are parsed
    "SYSTEMD_IGNORE_CHROOT": "1",  # a pod uses chroot, in which systemctl may do nothing and exit 0
}
_OUTPUT_BYTES = 64 << 10

# Commands whose process could not be killed. Running one again would only add another stuck process.
_stuck: dict[tuple[str, ...], Child] = {}


class Completed(Struct, frozen=True):
    status: int | None  # negative for a signal; None if it could not start or passed its deadline
    output: str
    timed_out: bool = False


def find_program(root: HostRoot, name: str) -> str | None:
    return next((path for base in _PATH.split(":") if root.exists(path := f"{base}/{name}")), None)


async def run(
    root: HostRoot,
    command: Sequence[str],
    deadline: float,
    *,
    dies_with_us: bool = False,
    keep_end: bool = False,
) -> Completed:
    """Runs a command. Of a long output it keeps the start, or with `keep_end` the end.

    Pass `dies_with_us` for a program that only reads. Any other is left to finish if the agent is killed.
    """
    if not root.live:
        raise PermissionError(f"{root.directory} is a snapshot, in which nothing is executed")
    if root.directory != "/":
        command = [shutil.which("chroot", path=_PATH) or "chroot", root.directory, *command]
    if (earlier := _stuck.pop(tuple(command), None)) and await earlier.stop() is None:
        _stuck[tuple(command)] = earlier
        return Completed(None, f"process {earlier.pid} is still stuck", timed_out=True)
    try:
        # Output goes to a file, because a daemon that the program starts would keep a pipe open.
        with _scratch_file() as output:
            child = Child(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output.fileno(),
                stderr=output.fileno(),
                dies_with_us=dies_with_us,
                env=_ENVIRONMENT,
            )
            try:
                status = await child.wait(deadline)
            finally:  # past its deadline, or cancelled because the agent stops
                if child.status is None:
                    _stuck[tuple(command)] = child  # first, as the next wait can be cancelled too
                    if await child.stop() is not None:
                        _stuck.pop(tuple(command), None)
            start = max(os.fstat(output.fileno()).st_size - _OUTPUT_BYTES, 0) if keep_end else 0
            text = safe_text(os.pread(output.fileno(), _OUTPUT_BYTES, start)).strip()
    except OSError as error:
        return Completed(None, f"{safe_name(command[0])}: {error.strerror}")
    return Completed(status, text, timed_out=status is None)


def _scratch_file() -> BinaryIO:
    try:
        return open(os.memfd_create("output"), "r+b")  # works on a full disk
    except (AttributeError, OSError):  # before Linux 3.17 or glibc 2.27
        return TemporaryFile()
