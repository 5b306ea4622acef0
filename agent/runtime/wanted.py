"""The settings that a container runtime should have, and whether the running one has them."""

from __future__ import annotations

import re

from modules.verdict import Verdict, failed, skipped, waiting
from probes.document import Section
from probes.profile import Profile
from probes.root import HostRoot
from probes.runtime import Runtime

_CDI_SINCE = {"containerd": (1, 7), "docker": (25, 0)}


class RefusedError(Exception):
    """Nothing was changed, for a reason that the verdict gives."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict.message)
        self.verdict = verdict


class Handler(Section, frozen=True):
    name: str
    program: str
    default: bool = False


class Wanted(Section, frozen=True):
    cdi: bool
    handler: Handler | None = None

    def __str__(self) -> str:
        parts = ["CDI on"] * self.cdi
        if self.handler:
            parts.append(f"the {self.handler.name} runtime{' as its default' * self.handler.default}")
        return " and ".join(parts)

    def met_by(self, runtime: Runtime) -> bool | None:
        """Whether `runtime` has these settings. None if none is wrong, but it does not report them all."""
        answers = [runtime.cdi] * self.cdi
        if handler := self.handler:
            answers.append(handler.name in runtime.handlers if runtime.handlers else None)
            if handler.default:
                answers.append(runtime.default_handler == handler.name if runtime.default_handler else None)
        return False if False in answers else None if None in answers else True


def release(runtime: Runtime | None) -> tuple[int, int] | None:
    found = re.match(r"([0-9]{1,4})\.([0-9]{1,4})", runtime.version) if runtime else None
    return (int(found[1]), int(found[2])) if found else None


def want(running: Runtime | None, handler: Handler | None, *, cdi: bool) -> Wanted:
    """Returns the settings to aim for. A runtime too old for CDI gets the handler alone, or is refused."""
    if running and (known := release(running)) and known < (since := _CDI_SINCE.get(running.name, (0, 0))):
        if not handler:
            message = f"{running.name} {running.version} has no CDI, which came with {since[0]}.{since[1]}"
            raise RefusedError(skipped("cdi-unsupported", message))
        cdi = False
    return Wanted(cdi, handler)


def vendor_handler(host: HostRoot, profile: Profile, *, default: bool) -> Handler:
    if not (runtime := profile.container.runtime):
        message = f"{profile.name} has no container runtime of its own"
        raise RefusedError(
            failed("no-vendor-runtime", message, "Leave the vendor out: its devices need none.")
        )
    for program in runtime.programs:
        if is_program(host, program):
            return Handler(runtime.name, program, default)
    message = f"there is no program at {' or '.join(runtime.programs)}"
    raise RefusedError(waiting("runtime-program-missing", message, "Install the vendor's container toolkit."))


def is_program(host: HostRoot, path: str) -> bool:
    found = host.stat(path)
    return bool(found and found.st_mode & 0o111 and host.names(path) is None)
