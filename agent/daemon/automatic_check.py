"""`check.automatic`: the agent runs `accelnode check` once for each driver that it finds newly loaded.

The check is a child process, so that neither its libraries nor a crash affect the agent.
"""

from __future__ import annotations

import asyncio
import logging
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile

import probes
from agent.local.under_test import is_check_running
from agent.maintenance.reload import Agent
from agent.persistence.memory import Memory
from modules.channel import describe_end
from modules.child import Child
from probes.text import last_line, safe_name

log = logging.getLogger(__name__)

_PATIENCE = 300.0  # for peer memory and the fabric; after that the check runs without them
_PORT_PATIENCE = 60.0  # for a port that has never had a link, and so may have no cable
_AWAITED = (".driver", ".peermem", ".fabric", ".health", ".metrics")
_POLL, _PAUSE, _TRIES = 0.5, 10.0, 3

Versions = dict[str, str]  # of the drivers, by vendor


async def check_when_due(agent: Agent, run_dir: Path) -> None:
    """Runs the check each time it becomes due. Never returns."""
    failures = 0
    while True:
        await agent.cycles.until(lambda: _due(agent))
        await agent.cycles.until(lambda: _has_settled(agent), _PATIENCE)
        await agent.cycles.until(lambda: _has_ports(agent), _PORT_PATIENCE)
        while is_check_running(run_dir):  # noqa: ASYNC110  its lock sends no event
            await asyncio.sleep(_POLL)
        if not (versions := _due(agent)):
            continue
        error = await _check(agent, run_dir, versions)
        if not _is_still_due(agent, versions):
            continue
        failures = failures + 1 if error else 0
        if error:
            log.error("the check has ended without a result: %s", error)
        if error and failures % _TRIES:
            await asyncio.sleep(_PAUSE)
        else:
            await agent.commit(partial(_checked, versions=versions, error=error))


def _checked(memory: Memory, versions: Versions, error: str | None) -> Memory:
    return memory.with_boot(checked=memory.boot.checked | versions, check_error=error)


def _due(agent: Agent) -> Versions:
    state, reload = agent.state, agent.memory.reload
    if state is None or (reload and reload.step != "turn"):
        return {}
    return {each.name: each.driver_version or "" for each in state.vendors if each.name in state.checks_due}


def _is_still_due(agent: Agent, versions: Versions) -> bool:
    """Whether the check of these drivers is still wanted. It is not once a hold or a reload has begun."""
    return versions.items() <= _due(agent).items()


def _has_settled(agent: Agent) -> bool:
    parts = agent.state.components.items() if agent.state else ()
    return not any(name.endswith(_AWAITED) and part.state == "waiting" for name, part in parts)


def _has_ports(agent: Agent) -> bool:
    return not (agent.state and any(pair.nic.down for pair in agent.state.diagnosis.topology.pairs))


async def _check(agent: Agent, run_dir: Path, versions: Versions) -> str | None:
    """Runs the check, and returns why it gave no report, or None. No deadline here: each test has one."""
    given = {**agent.settings.options, "run_dir": str(run_dir)}
    variables = {f"ACCELNODE_{name.upper()}": value for name, value in given.items() if value}
    # Keep the working directory, as options may be relative paths. The child imports this installation.
    start = f"import sys; sys.path[0] = {str(Path(probes.__file__).parents[1])!r}; import agent.__main__"
    log.info("checking the cards of %s", ", ".join(versions))
    try:
        with TemporaryFile() as report, TemporaryFile() as errors:
            child = Child(
                [sys.executable, "-c", start, "check", "--quiet", "--output=table", "--", *versions],
                stdin=subprocess.DEVNULL,
                stdout=report.fileno(),
                stderr=errors.fileno(),
                dies_with_us=True,
                env=os.environ | variables,
            )
            try:
                while child.status is None and _is_still_due(agent, versions):
                    await child.wait(_POLL)
            finally:
                await asyncio.shield(child.stop())
            errors.seek(0)
            said = safe_name(last_line(errors.read()))
            if child.status not in (0, 1) or not os.fstat(report.fileno()).st_size:
                return said or describe_end(child.status or 0)
    except OSError as error:
        return str(error)
    log.info("the check has ended. %s", said)
    return None
