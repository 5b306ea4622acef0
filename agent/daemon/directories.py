"""The daemon's state and run directories, which it owns for as long as it runs."""

from __future__ import annotations

import errno
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from agent.configuration.settings import Settings
from agent.daemon.listeners import CONTROL_SOCKET, Routes, listen_for_control
from agent.local.locks import LOCK, STATE_LOCK, AgentRunningError, FileLock
from modules.verdict import Verdict, failed
from probes.text_files import file_stamp

log = logging.getLogger(__name__)

_LOCK_PATIENCE = 3.0
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


class Directories:
    def __init__(self, state: Path, run: Path) -> None:
        self.state = state
        self.run = run
        self.trouble: Verdict | None = None  # why commands cannot reach the agent
        self._locks = FileLock(state / STATE_LOCK), FileLock(run / LOCK)
        self._routes: Routes = {}
        self._listener = ExitStack()
        self._socket: object = None

    def take(self) -> None:
        """Takes both locks, tolerating a full or read-only disk so that drivers load. `restore` retries."""
        state_lock, run_lock = self._locks
        with suppress(OSError):
            state_lock.take(_LOCK_PATIENCE)
        try:
            run_lock.take(_LOCK_PATIENCE)
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise

    def release(self) -> None:
        for lock in self._locks:
            lock.release()

    @contextmanager
    def serving(self, routes: Routes) -> Iterator[None]:
        self._routes = routes
        with self._listener:
            self.restore()
            yield

    def restore(self) -> bool:
        """Recreates deleted locks and the control socket. True if it has started to listen anew.

        Raises AgentRunningError if another agent has locked the state directory.
        """
        state_lock, run_lock = self._locks
        with suppress(OSError):  # the `state-file` output reports it
            state_lock.take()
        if run_lock.held and self._socket and self._socket == file_stamp(self.run / CONTROL_SOCKET):
            return False
        self._listener.close()
        try:
            run_lock.take()
            self._listener.enter_context(listen_for_control(self.run, self._routes))
        except (OSError, AgentRunningError) as error:
            trouble = failed("no-control-socket", str(error), f"Check space and permissions in {self.run}.")
            if trouble != self.trouble:
                log.error("commands cannot reach the agent: %s", error)
            self._socket, self.trouble = None, trouble
            return False
        self._socket, self.trouble = file_stamp(self.run / CONTROL_SOCKET), None
        return True


@contextmanager
def owned_directories(settings: Settings) -> Iterator[Directories]:
    with ExitStack() as stack:
        state, run = (
            given or Path(stack.enter_context(TemporaryDirectory(prefix="accelnode-")))
            for given in (settings.state_dir, settings.run_dir)
        )
        directories = Directories(state, run)
        stack.callback(directories.release)
        directories.take()
        yield directories
