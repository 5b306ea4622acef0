"""The locks that allow one agent on a host, and one writer of a state directory."""

from __future__ import annotations

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

LOCK = "agent.lock"
STATE_LOCK = "state.lock"


class AgentRunningError(Exception):
    pass


class FileLock:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None

    @property
    def held(self) -> bool:
        """Whether we hold the lock. False once its file is deleted: another process could lock a new one."""
        try:
            return self._descriptor is not None and os.path.samestat(
                os.fstat(self._descriptor), self.path.stat()
            )
        except OSError:
            return False

    def take(self, patience: float = 0.0) -> None:
        """Takes the lock, waiting up to `patience` seconds. Raises AgentRunningError or OSError."""
        give_up = time.monotonic() + patience
        while not self.held:  # its last holder may have deleted the file that we waited for
            self.release()
            self.path.parent.mkdir(parents=True, exist_ok=True)
            # Root only: anyone who could open it could hold it.
            self._descriptor = descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                holder = os.read(descriptor, 20)
                self.release()
                if time.monotonic() >= give_up:
                    process = f" (process {int(holder)})" if holder.isdigit() else ""
                    raise AgentRunningError(f"another agent{process} holds {self.path}") from None
                time.sleep(0.1)
            else:
                with suppress(OSError):  # on a full disk, only the pid in AgentRunningError is lost
                    os.ftruncate(descriptor, 0)
                    os.write(descriptor, str(os.getpid()).encode())

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None


@contextmanager
def _holding(path: Path, patience: float) -> Iterator[None]:
    lock = FileLock(path)
    try:
        lock.take(patience)
        yield
    finally:
        lock.release()


@contextmanager
def host_lock(run_dir: Path, patience: float = 0.0, *, state_dir: Path | None = None) -> Iterator[None]:
    """Holds an agent's locks for a command that does its work.

    The state directory is locked too, as the run directory may have been deleted under a running agent.
    """
    with ExitStack() as stack:
        for path in (*([state_dir / STATE_LOCK] if state_dir else []), run_dir / LOCK):
            stack.enter_context(_holding(path, patience))
        yield
