"""Reads and changes this node through Slurm's own `scontrol`."""

from __future__ import annotations

import os
import shutil
import subprocess

from agent.slurm.drain import SlurmNode, Step
from probes.text import last_line, safe_name

DEADLINE = 8.0  # by itself, scontrol waits much longer for an unreachable slurmctld
# slurmd gives its health check no PATH.
_DIRECTORIES = "/usr/bin:/bin:/usr/local/bin:/opt/slurm/bin"


def find_scontrol(configured: str | None) -> str:
    path = os.pathsep.join(filter(None, (os.environ.get("PATH"), _DIRECTORIES)))
    if found := shutil.which(configured or "scontrol", path=path):
        return found
    raise OSError(f"{configured or 'scontrol'} was not found; name it as slurm.scontrol in the configuration")


def read_node(scontrol: str, name: str) -> SlurmNode:
    said = _run(scontrol, "--all", "show", "node", name)
    if node := SlurmNode.parse(said.decode(errors="replace")):
        return node
    raise OSError(f"scontrol shows no state for {name}: {safe_name(last_line(said))}")


def update_node(scontrol: str, name: str, step: Step) -> None:
    reason = [f"Reason={step.reason}"] if step.reason else []
    _run(scontrol, "update", f"NodeName={name}", f"State={step.action.upper()}", *reason)


def _run(scontrol: str, *arguments: str) -> bytes:
    """Runs scontrol and returns stdout. It inherits our environment, which may name Slurm's configuration."""
    try:
        done = subprocess.run(
            [scontrol, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=DEADLINE,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise OSError(f"scontrol did not answer in {DEADLINE:g} s; is slurmctld running?") from None
    if done.returncode:
        raise OSError(f"scontrol failed: {safe_name(last_line(done.stderr or done.stdout))}")
    return done.stdout
