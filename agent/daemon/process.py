"""The daemon as a process: its lock, listeners and signals, and the supervision of its tasks."""

from __future__ import annotations

import asyncio
import ctypes
import json
import logging
import signal
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from agent import __version__
from agent.concurrency.tasks import first_of
from agent.concurrency.threads import in_thread
from agent.configuration.settings import Settings
from agent.daemon import systemd
from agent.daemon.control import Control
from agent.daemon.directories import Directories, owned_directories
from agent.daemon.gate import Gate
from agent.daemon.listeners import Query, Reply, Routes, listen_on_network
from agent.daemon.loop import Daemon
from agent.daemon.services import Job
from agent.decide.boot import pods_await_devices
from agent.local.locks import AgentRunningError
from agent.metrics import CONTENT_TYPE
from agent.reporting.documents import Json
from agent.state import NodeState

log = logging.getLogger(__name__)

_READY_DEADLINE = 30.0
_GREETING_PATIENCE = 5.0
_STOP_PATIENCE = 15.0
_M_ARENA_MAX = -8  # from <malloc.h>

T = TypeVar("T")
Greeting = Callable[[Json, str, Path], None]  # the first status, the listener's URL, the run directory


def run_daemon(settings: Settings, greet: Greeting | None = None) -> None:
    """Returns on SIGTERM or SIGINT. Labels, wait files and modules stay, unless the host is shutting down."""
    # glibc gives each thread a heap of its own, though the GIL lets only one of them allocate at a time.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)
    asyncio.run(_serve(settings, greet))


def run_temporary_agent(settings: Settings, vendor: str, command: Callable[[], T]) -> T:
    """Runs `command` beside a daemon for one vendor, which serves only its control socket."""

    async def stay(directories: Directories) -> T:
        alone = replace(settings, kubelet=None, usage_dir=None)
        daemon = Daemon(alone, directories.state, directories.run, only=[vendor])
        with directories.serving(Control(daemon, lambda: None).routes):
            if directories.trouble:
                raise OSError(directories.trouble.message)
            done = asyncio.create_task(in_thread(command))
            await _supervise(daemon, done)
            return done.result()

    with owned_directories(settings) as directories:
        return asyncio.run(stay(directories))


async def _serve(settings: Settings, greet: Greeting | None) -> None:
    loop, stop, retire = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
    with owned_directories(settings) as directories:
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stop.set)
        daemon = Daemon(settings, directories.state, directories.run)
        loop.add_signal_handler(signal.SIGHUP, daemon.reread_config)
        routes = _read_only_routes(daemon)
        with (
            listen_on_network(*settings.listen, routes) as url,
            directories.serving({**routes, **Control(daemon, retire.set).routes}),
        ):
            kind = "host" if settings.host.live else "snapshot"
            log.info(
                "accelnode %s on the %s at %s, serving %s", __version__, kind, settings.host.directory, url
            )
            gate = Gate(daemon, directories.run)
            ending = asyncio.create_task(first_of(_until_stopped(stop, gate), retire.wait()))
            greeting = greet and partial(_greet, daemon, greet, url, directories.run)
            daemon.on_poll = partial(_keep, directories, daemon, gate)
            daemon.on_poll()
            await _supervise(daemon, ending, _announce(daemon, gate, greeting), gate.follow_hook())
    if not stop.is_set():
        await _stay_retired(settings, stop)
    systemd.notify("STOPPING=1")


async def _until_stopped(stop: asyncio.Event, gate: Gate) -> None:
    await stop.wait()
    await gate.raise_at_shutdown()


def _keep(directories: Directories, daemon: Daemon, gate: Gate) -> None:
    gate.poll()
    if directories.restore():
        daemon.wakeups.decide()  # which writes the wait files again
    daemon.more_outputs = {"control": directories.trouble} if directories.trouble else {}


async def _supervise(daemon: Daemon, ending: asyncio.Task[Any], *more: Job) -> None:
    tasks = [asyncio.create_task(job) for job in (*await daemon.jobs(), *more)]
    ended, _ = await asyncio.wait([*tasks, ending], return_when=asyncio.FIRST_COMPLETED)
    for task in (*tasks, ending):
        task.cancel()
    await asyncio.wait(tasks, timeout=_STOP_PATIENCE)
    await daemon.actor.finish(_STOP_PATIENCE)
    for task in ended - {ending}:
        if isinstance(error := task.exception(), AgentRunningError):
            raise error
        # An agent that has lost a task would publish stale state, so exit and let the supervisor restart it.
        raise RuntimeError(f"{task.get_coro()} ended") from error


async def _announce(daemon: Daemon, gate: Gate, greet: Callable[[], Job] | None) -> None:
    # The kubelet's unit starts after ours, and a slow driver must not keep it from starting.
    await daemon.cycles.until(lambda: daemon.settled, _READY_DEADLINE)
    if (kubelet := daemon.services.kubelet) and kubelet.facts.holdings and not kubelet.facts.present:
        # Pods had devices before the reboot. The kubelet rejects them unless its first list has those
        # devices.
        await daemon.cycles.until(
            lambda: daemon.settled and daemon.state and not pods_await_devices(daemon.state, kubelet.facts),
            _READY_DEADLINE,
        )
    if kubelet and not kubelet.facts.present and daemon.state and not daemon.state.drivers.done:
        # After a crash the Node still has the last boot's flags, by which the kubelet would admit pods.
        await gate.until_published()
    systemd.notify("READY=1")
    if greet:
        await greet()
    await systemd.feed_watchdog(lambda: daemon.alive)


async def _greet(daemon: Daemon, greet: Greeting, url: str, run_dir: Path) -> None:
    await daemon.cycles.until(lambda: daemon.state and _sampled(daemon.state), _GREETING_PATIENCE)
    if status := daemon.status():
        greet(status, url, run_dir)


async def _stay_retired(settings: Settings, stop: asyncio.Event) -> None:
    """Idles after `accelnode cleanup`. If we exited, the restarted agent would publish everything again."""
    log.warning("this node is being cleaned up; idle until restarted")
    with listen_on_network(*settings.listen, {("GET", "/healthz"): lambda _: Reply(b"ok\n")}):
        await first_of(stop.wait(), systemd.feed_watchdog(lambda: True))


def _read_only_routes(daemon: Daemon) -> Routes:
    def check(passed: bool, otherwise: str) -> Reply:
        return Reply(b"ok\n") if passed else Reply(f"{otherwise}\n".encode(), HTTPStatus.SERVICE_UNAVAILABLE)

    def status(_: Query) -> Reply:
        report = daemon.status()
        return (
            Reply(json.dumps(report).encode(), content_type="application/json")
            if report
            else check(False, "starting")
        )

    return {
        ("GET", "/metrics"): lambda _: Reply(daemon.page(), content_type=CONTENT_TYPE),
        ("GET", "/healthz"): lambda _: check(daemon.alive, "the loop has stalled"),
        ("GET", "/readyz"): lambda _: check(daemon.state is not None, "starting"),
        ("GET", "/status"): status,
    }


def _sampled(state: NodeState) -> bool:
    return all(verdict.reason != "starting" for verdict in state.components.values())
