"""Findings about the driver's files that a container does not get."""

from __future__ import annotations

from collections.abc import Iterator
from fnmatch import fnmatchcase

from agent.decide.delivery import cdi_hooks
from agent.state import Finding
from probes.driver_files import LOADER_DIRECTORIES, PROGRAM_DIRECTORIES
from probes.facts import VendorFacts

_ENABLE_CDI = (
    "Enable CDI with `accelnode runtime configure --restart`, and leave allocation.delivery at auto."
)


def diagnose(vendor: VendorFacts, *, by_mounts: bool = False, expected: bool = False) -> Iterator[Finding]:
    """A host with none of the driver's libraries is not told so, unless containers are `expected`."""
    for file in vendor.unusable_files:
        evidence = f"{file.path} {file.cause}, so containers do not get it"
        yield Finding("driver-file-unusable", "warning", file.path, evidence, file.remedy)
    if expected or any(file.library for file in vendor.files):
        yield from _required(vendor, by_mounts)
    yield from _programs(vendor, by_mounts)
    if by_mounts:
        yield from _left_out(vendor)
    if vendor.wants_hooks:
        yield from _hooks(vendor, by_mounts)


def _required_names(vendor: VendorFacts) -> list[str]:
    return list(
        dict.fromkeys(filter(None, (*vendor.profile.container.required, vendor.profile.driver.library)))
    )


def _required(vendor: VendorFacts, by_mounts: bool) -> Iterator[Finding]:
    targets = {f"{LOADER_DIRECTORIES[0]}/{name}": name for name in _required_names(vendor)}
    found = {targets[file.container_path]: file for file in vendor.files if file.container_path in targets}
    if absent := [name for name in targets.values() if name not in found]:
        evidence = f"containers lack these driver files, which were not found: {', '.join(absent)}"
        remedy = f"Install the driver's user-space packages, or set vendors.{vendor.name}.driverRoot."
        yield Finding("libraries-missing", "warning", vendor.name, evidence, remedy)
    for name, file in found.items():
        if by_mounts and not file.lasting:
            evidence = f"{name} is at {file.host_path}, which an upgrade would move, so it is not mounted"
            yield Finding("libraries-missing", "warning", vendor.name, evidence, _ENABLE_CDI)


def _programs(vendor: VendorFacts, by_mounts: bool) -> Iterator[Finding]:
    for written in vendor.profile.container.programs:
        pattern = written.format(version=vendor.driver.version or "{version}")
        found = [file for file in vendor.files if fnmatchcase(file.container_path, f"/usr/bin/{pattern}")]
        if any(fnmatchcase(file.path, f"*bin/{pattern}") for file in vendor.unusable_files):
            continue
        remedy = "Install it, link to it from one of these, or move it to container.optionalPrograms."
        if "{version}" in pattern:
            cause, remedy = "the driver's version is unknown", "Name it without {version}."
        elif not found:
            cause = f"it is in none of {', '.join(PROGRAM_DIRECTORIES)}"
        elif by_mounts and not all(file.lasting for file in found):
            cause, remedy = "an upgrade would move it, so it is not mounted", _ENABLE_CDI
        else:
            continue
        evidence = f"containers do not get {written}: {cause}"
        yield Finding("program-missing", "warning", vendor.name, evidence, remedy)


def _left_out(vendor: VendorFacts) -> Iterator[Finding]:
    """Reports the libraries that delivery by mounts omits because they have only a versioned name.

    Omitted firmware is not reported, since the kernel reads the host's copy.
    """
    mounted = {file.library for file in vendor.files if file.lasting}
    libraries = sorted({file.library for file in vendor.files if file.library} - mounted)
    if not libraries:
        return
    uses = [
        use
        for pattern, use in vendor.profile.container.uses.items()
        if any(fnmatchcase(name, pattern) for name in libraries)
    ]
    sockets = [file.container_path for file in vendor.files if file.socket]
    evidence = (
        f"delivery by mounts leaves out {', '.join((*libraries, *sockets))}. "
        f"What will not work in a container: {'; '.join(uses) or 'programs that open them'}"
    )
    yield Finding("libraries-left-out", "warning", vendor.name, evidence, _ENABLE_CDI)


def _hooks(vendor: VendorFacts, by_mounts: bool) -> Iterator[Finding]:
    hooks, program, setting = (
        vendor.profile.container.hooks,
        vendor.hook_program,
        f"vendors.{vendor.name}.cdiHooks",
    )
    if hooks is None:
        cause, remedy = "its profile names no hooks", f"Remove {setting}."
    elif by_mounts:
        cause, remedy = "hooks need CDI, and the delivery is by mounts", _ENABLE_CDI
    elif cdi_hooks(vendor):
        return
    else:
        remedy = f"Install release {hooks.oldest} or newer, or remove {setting}."
        cause = f"{hooks.programs[0]} is not installed"
        if program:
            release = program.version or "of an unknown release"
            cause = f"{program.path} is {release}, and those before {hooks.oldest} let containers escape"
    yield Finding("cdi-hooks-unused", "warning", vendor.name, f"{setting} is true, but {cause}", remedy)
