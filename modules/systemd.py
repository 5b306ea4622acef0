"""The host's systemd, for work that has to outlive the agent or its pod."""

from __future__ import annotations

from collections.abc import Sequence

from modules import command
from probes.root import HostRoot, parse_fields

_DEADLINE = 30.0


def runs_systemd(host: HostRoot) -> bool:
    """Whether the host was booted with systemd, tested as sd_booted(3) does."""
    return host.live and host.exists("/run/systemd/system")


async def systemctl(host: HostRoot, *arguments: str, deadline: float = _DEADLINE) -> command.Completed:
    return await command.run(host, ["systemctl", *arguments], deadline)


async def unit_state(host: HostRoot, unit: str) -> dict[str, str]:
    """Returns a unit's state and exit status; LoadState is `not-found` for a missing unit. Raises OSError."""
    done = await systemctl(host, "show", "--property=LoadState,SubState,ExecMainCode,ExecMainStatus", unit)
    state = parse_fields(done.output, "=")
    if "LoadState" not in state:
        raise OSError(f"systemctl show {unit}: {done.output or 'no answer'}")
    return state


async def start_transient(host: HostRoot, unit: str, options: Sequence[str], program: Sequence[str]) -> None:
    """Runs `program` as a transient unit, which remains after exit until it is stopped. Raises OSError."""
    arguments = (each.replace("$", "$$") for each in program)  # systemd would expand variables
    starter = "systemd-run", "--quiet", f"--unit={unit}", "--remain-after-exit", *options, "--"
    if (done := await command.run(host, [*starter, *arguments], _DEADLINE)).status != 0:
        raise OSError(f"systemd-run {unit}: {done.output or 'no answer'}")
