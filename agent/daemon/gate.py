"""Raises the Node's wait flags at shutdown, so that they are right through a reboot, when no agent runs."""

from __future__ import annotations

import asyncio
import logging
from contextlib import suppress
from pathlib import Path

from agent.concurrency.tasks import wait_for_event
from agent.daemon.loop import Daemon
from agent.local.locks import AgentRunningError, FileLock
from agent.maintenance.shutdown_hook import LOCK, NOTICE, PATIENCE, ShutdownHook
from modules.systemd import runs_systemd, systemctl

log = logging.getLogger(__name__)

_WRITE_PATIENCE = 10.0
_SYSTEMCTL_PATIENCE = 5.0


class Gate:
    def __init__(self, daemon: Daemon, run_dir: Path) -> None:
        self._daemon = daemon
        self._run_dir = run_dir
        self._noticed = asyncio.Event()

    @property
    def _has_flags(self) -> bool:
        settings, state = self._daemon.settings, self._daemon.state
        return bool((settings.cluster or settings.config.labels.feature_file) and state and state.vendors)

    def poll(self) -> None:
        if (self._run_dir / NOTICE).exists():
            self._noticed.set()

    async def follow_hook(self) -> None:
        """Starts the shutdown hook, and raises the wait flags when it gives notice. Never returns."""
        daemon = self._daemon
        if hook := ShutdownHook.of(daemon.settings.host, self._run_dir):
            if self._noticed.is_set():  # this agent may have started in the middle of a shutdown
                await self.raise_at_shutdown()
            await daemon.cycles.until(lambda: daemon.settled and self._has_flags and not daemon.shutting_down)
            try:
                await self._serve(hook)
            except (OSError, AgentRunningError) as error:
                log.warning("the wait flags may stay down through a reboot: %s", error)
        await asyncio.Event().wait()

    async def _serve(self, hook: ShutdownHook) -> None:
        lock = FileLock(self._run_dir / LOCK)
        try:
            lock.take()
            (self._run_dir / NOTICE).unlink(missing_ok=True)
            self._noticed.clear()
            if not await hook.is_there():
                await hook.start()
            await wait_for_event(self._noticed, None)
            if not await self.raise_at_shutdown():
                raise OSError(f"{hook.unit} was stopped; the next agent starts it again")
        finally:
            lock.release()

    async def raise_at_shutdown(self) -> bool:
        """Raises the wait flags if the host, and not only the agent, is stopping. Returns whether it is."""
        daemon, host = self._daemon, self._daemon.settings.host
        if not daemon.shutting_down:
            if not (runs_systemd(host) and self._has_flags):
                return False
            answer = await systemctl(host, "is-system-running", deadline=_SYSTEMCTL_PATIENCE)
            if answer.output != "stopping":
                return False
            log.info("the host is shutting down: raising the wait flags")
        daemon.systemd_stops = True
        with suppress(asyncio.TimeoutError):  # the loop may be stuck
            await asyncio.wait_for(daemon.commit(lambda memory: memory), PATIENCE - _WRITE_PATIENCE)
        await self.until_published()
        return True

    async def until_published(self) -> None:
        cluster = self._daemon.cluster
        if cluster and not await cluster.node_changes.until(lambda: cluster.has_labels, _WRITE_PATIENCE):
            log.warning("the Node does not have the wait flags yet: %s", cluster.verdict.message)
