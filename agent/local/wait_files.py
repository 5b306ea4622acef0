"""Wait files: `<run-dir>/ready/<name>` exists while there is nothing to wait for.

A file can go stale, so each records its boot id, the modules that it depends on, and when it expires.
"""

from __future__ import annotations

from pathlib import Path

import msgspec
from msgspec.structs import replace

from agent.local.files import is_draft, write_atomically
from agent.state import NodeState
from probes.document import Section
from probes.kernel import Kernel

EVERYTHING = "all"
_LIFETIME = 120.0
_RENEWAL = 20.0


class WaitFile(Section, frozen=True):
    format_version: int
    state: str
    boot_id: str | None
    driver_version: str | None
    modules: tuple[str, ...]
    valid_until_uptime: float = 0.0


def _wanted(state: NodeState) -> dict[str, WaitFile]:
    kernel = state.facts.kernel

    def modules(vendor: str | None, part: str) -> tuple[str, ...]:
        steps = (
            s for s in state.steps if vendor in (None, s.vendor) and s.part == part and s.state == "loaded"
        )
        return tuple(step.module for step in steps if step.module and step.module in (kernel.modules or ()))

    files = {}
    if state.drivers.done:
        files[EVERYTHING] = WaitFile(1, "ready", kernel.boot_id, None, modules(None, "driver"))
    for vendor in state.vendors:
        for name, verdict in vendor.components.items():
            if verdict.done:
                file = WaitFile(
                    1, verdict.state, kernel.boot_id, vendor.driver_version, modules(vendor.name, name)
                )
                files[f"{vendor.name}.{name}"] = file
                if name == "driver":
                    files[vendor.name] = file
    return files


class WaitFiles:
    def __init__(self, run_dir: Path) -> None:
        self._directory = run_dir / "ready"
        self._written: dict[str, tuple[WaitFile, float]] = {}

    def publish(self, state: NodeState, now: float) -> None:
        wanted = _wanted(state)
        self._directory.mkdir(parents=True, exist_ok=True)
        present = {
            path.name for path in self._directory.iterdir() if path.is_file() and not is_draft(path.name)
        }
        # Removals first: they work on a full disk, and a stale file does more harm than a missing one.
        for name in present - wanted.keys():
            (self._directory / name).unlink(missing_ok=True)
        for name, file in wanted.items():
            last, written_at = self._written.get(name, (None, 0.0))
            if name not in present or last != file or now - written_at >= _RENEWAL:
                fresh = replace(file, valid_until_uptime=round(now + _LIFETIME, 1))
                write_atomically(self._directory / name, msgspec.json.encode(fresh) + b"\n")
                self._written[name] = file, now


def objection(run_dir: Path, name: str, kernel: Kernel, now: float) -> str | None:
    """Why `name` cannot be trusted to be ready. None if it can."""
    path = run_dir / "ready" / name
    try:
        file = msgspec.json.decode(path.read_bytes(), type=WaitFile)
    except FileNotFoundError:
        return f"{path} does not exist"
    except (OSError, msgspec.DecodeError) as error:
        return f"{path} cannot be read: {error}"
    if kernel.boot_id and file.boot_id and file.boot_id != kernel.boot_id:
        return f"{path} is from an earlier boot"
    if now > file.valid_until_uptime:
        return f"{path} has expired, so no agent is renewing it"
    if kernel.modules is not None and (gone := [name for name in file.modules if name not in kernel.modules]):
        return f"{gone[0]} has been unloaded since {path} was written"
    return None
