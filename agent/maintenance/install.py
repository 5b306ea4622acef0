"""Runs the configured `installCommand` on the host, with a deadline.

Under systemd the command runs as a transient unit. A package manager must not be cut off because the agent
restarts, nor run in the namespaces of the agent's pod or under the limits of its service.
"""

from __future__ import annotations

import signal
import zlib
from collections.abc import Sequence

from msgspec import Struct

from modules.command import find_program, run
from modules.systemd import runs_systemd, start_transient, systemctl, unit_state
from probes.root import HostRoot
from probes.utf8 import cut_to_bytes

KILL_AFTER = 30  # seconds between SIGTERM at the deadline and SIGKILL
_TIMED_OUT = 124  # the status of timeout(1)
_EXITED = "1"  # CLD_EXITED in ExecMainCode; with any other code, ExecMainStatus is a signal
_LINE_BYTES = 300


class InstallError(Exception):
    pass


class Install(Struct, frozen=True):
    host: HostRoot
    command: Sequence[str]
    seconds: float
    vendor: str
    token: str  # the reload's token, which gives each reload a unit name of its own

    @property
    def is_there(self) -> bool:
        program = self.command[0]
        return self.host.exists(program) if "/" in program else bool(find_program(self.host, program))

    async def advance(self) -> str | None:
        """Starts or polls the install. Returns None on success, or else its progress. Raises InstallError."""
        command = "timeout", f"--kill-after={KILL_AFTER}", f"{self.seconds:.0f}", *self.command
        if not runs_systemd(self.host):
            done = await run(self.host, command, self.seconds + 2 * KILL_AFTER, keep_end=True)
            return self._judge(_TIMED_OUT if done.timed_out else done.status, done.output)
        unit = f"accelnode-install-{self.vendor}-{zlib.crc32(self.token.encode()):08x}.service"
        state = await unit_state(self.host, unit)
        if state["LoadState"] == "not-found":
            await start_transient(
                self.host, unit, [f"--description=Install the {self.vendor} driver"], command
            )
        if state.get("SubState") not in ("exited", "failed"):
            return f"running {self.command[0]} as {unit}"
        status = int(state["ExecMainStatus"]) * (1 if state["ExecMainCode"] == _EXITED else -1)
        journal = "journalctl", "--quiet", "--no-pager", "--output=cat", "--lines=20", f"_SYSTEMD_UNIT={unit}"
        output = (await run(self.host, journal, KILL_AFTER)).output if status else ""
        await systemctl(self.host, "stop" if state["SubState"] == "exited" else "reset-failed", unit)
        return self._judge(status, output, f"; see `journalctl -u {unit}`")

    def _judge(self, status: int | None, output: str, more: str = "") -> str | None:
        if status == 0:
            return None
        from agent.snapshot.free_text import without_secrets  # compiling its regexes would slow startup

        if status is None:
            how = "could not be started"
        elif status == _TIMED_OUT:
            how = f"did not finish within {self.seconds:g} s"
        else:
            how = f"exited with {status}" if status > 0 else f"was ended by {signal.strsignal(-status)}"
        # This line is published on the Node, and a package's URL may hold a password.
        last = cut_to_bytes(without_secrets(output.rpartition("\n")[2][: 8 * _LINE_BYTES]), _LINE_BYTES)
        raise InstallError(f"{self.command[0]} {how}{f' ({last})' if last else ''}{more}")
