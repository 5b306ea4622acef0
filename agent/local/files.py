"""Atomic writes, and the lock that allows one agent on a host."""

from __future__ import annotations

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

LOCK = "agent.lock"


class AgentRunningError(Exception):
    pass


def write_atomically(path: Path, data: bytes, *, durable: bool = False) -> None:
    """A reader sees the old file or the new one. With `durable`, the next boot sees the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.tmp")  # NFD and CDI both skip a name like this
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o644), "wb") as file:
            file.write(data)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    if durable:  # or a power cut could undo the renaming, after the step that a journal announced
        _sync_directory(path.parent)


def _sync_directory(path: Path) -> None:
    with suppress(OSError):  # not every file system can
        descriptor = os.open(path, os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_if_changed(path: Path, data: bytes) -> None:
    """Those who watch the file reread it on every write."""
    if not path.is_file() or path.read_bytes() != data:
        write_atomically(path, data)


@contextmanager
def host_lock(run_dir: Path, patience: float = 0.0) -> Iterator[None]:
    run_dir.mkdir(parents=True, exist_ok=True)
    path = run_dir / LOCK
    # Root only: anyone who could open it could hold it.
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+") as file:
        give_up = time.monotonic() + patience
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() >= give_up:
                    raise AgentRunningError(f"another agent (process {file.read(20)}) holds {path}") from None
                time.sleep(0.1)
        file.truncate(0)
        file.write(str(os.getpid()))
        file.flush()
        yield
