"""A transient unit that delays the host's shutdown until the agent has raised the wait flags.

A pod gets its SIGTERM only after the network has stopped, because systemd does not stop containers. So the
unit is ordered after everything that a write to the API server needs, which makes it stop before them. When
it stops, it creates a file that the agent watches for, and then waits for a lock that the agent holds.
"""

from __future__ import annotations

import os
import re
import zlib
from pathlib import Path

from modules.command import find_program
from modules.systemd import runs_systemd, start_transient, systemctl, unit_state
from probes.root import HostRoot

NOTICE = "shutdown"
LOCK = "shutdown.lock"
PATIENCE = 15

# k3s and RKE2 are listed because they proxy their nodes' traffic to the API server.
_NEEDED = (
    "network.target network-online.target accelnode.service containerd.service crio.service docker.service "
    "kubelet.service k3s.service k3s-agent.service rke2-server.service rke2-agent.service"
)


class ShutdownHook:
    def __init__(self, host: HostRoot, directory: str) -> None:
        self._host = host
        self._directory = directory
        self.unit = f"accelnode-shutdown-{zlib.crc32(directory.encode()):08x}.service"

    @classmethod
    def of(cls, host: HostRoot, run_dir: Path) -> ShutdownHook | None:
        """Returns None without systemd, or if `run_dir` is hidden from the host or unsafe in a unit file."""
        directory = host.path_on_host(run_dir)
        if not (runs_systemd(host) and re.fullmatch(r"(?a)[-\w./]+", directory) and host.exists(directory)):
            return None
        return (
            cls(host, directory)
            if run_dir.is_dir() and os.path.samefile(host.locate(directory), run_dir)
            else None
        )

    async def is_there(self) -> bool:
        """Whether the unit exists. Raises OSError."""
        return (await unit_state(self._host, self.unit))["LoadState"] != "not-found"

    async def start(self) -> None:
        """Creates the unit, without waiting for it to become active. Raises OSError."""
        touch, flock, true = programs = [find_program(self._host, n) for n in ("touch", "flock", "true")]
        if not all(programs):
            raise OSError("the host lacks touch, flock or true")
        options = (
            "--no-block",  # the unit waits for those in After=, which may take minutes at boot
            "--description=Raise accelnode's wait flags at shutdown",
            f"--property=After={_NEEDED}",
            f"--property=ExecStop=-{touch} {self._directory}/{NOTICE}",
            f"--property=ExecStop=-{flock} --wait {PATIENCE} {self._directory}/{LOCK} {true}",
        )
        await start_transient(self._host, self.unit, options, ["true"])

    async def stop(self) -> None:
        await systemctl(self._host, "stop", self.unit)
