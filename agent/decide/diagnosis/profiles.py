"""Findings about the user's profiles and about installed vendor packages."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from agent.configuration.ownership import taken_resources
from agent.decide.diagnosis import driver_files
from agent.decide.diagnosis.context import Context
from agent.decide.packages import REPAIR_PACKAGE, reader_failure
from agent.state import Finding
from probes.text import safe_name
from probes.vendors.profiles import Note


def diagnose(context: Context, told: Collection[tuple[str, str]]) -> Iterator[Finding]:
    yield from map(_of_note, context.vendor_notes)
    for vendor, _ in context.in_use():
        failure = reader_failure(vendor)
        if failure and all(code != failure.reason for code, _ in told):
            yield Finding("package-failed", "error", vendor.name, failure.message, REPAIR_PACKAGE)
        if cause := context.exporter_failures.get(vendor.name):
            yield Finding("package-failed", "warning", vendor.name, cause, REPAIR_PACKAGE)
    yield from _programs(context)
    yield from _taken_resources(context)


def _of_note(note: Note) -> Finding:
    vendor, text = safe_name(note.vendor), safe_name(note.text)
    if note.kind == "unusable":
        return Finding("package-unusable", "warning", vendor, text, REPAIR_PACKAGE)
    if note.kind == "mistake":
        remedy = "Correct it, and restart the agent. `accelnode config check` gives the file and the line."
        return Finding("profile-mistake", "warning", vendor, text, remedy)
    return Finding(
        "profile-replaced", "info", vendor, text, "To get that vendor instead, delete your profile."
    )


def _programs(context: Context) -> Iterator[Finding]:
    """Reports undelivered driver files in the two cases that containers.py does not cover.

    Those are a NIC vendor, and `delivery: runtime` for a vendor that has no runtime of its own.
    """
    for vendor, state in context.in_use():
        container = vendor.profile.container
        if not (container.programs and state.cdi):
            continue
        if vendor.profile.provides_rdma:
            yield from driver_files.diagnose(vendor)
        elif (
            context.delivery.wanted == "runtime"
            and not container.runtime
            and context.config.allocation.mode != "dra"
        ):
            evidence = (
                f"containers do not get {', '.join(container.programs)}: allocation.delivery is runtime, "
                "and this vendor has no runtime of its own"
            )
            yield Finding(
                "program-missing", "warning", vendor.name, evidence, "Set allocation.delivery to auto."
            )


def _taken_resources(context: Context) -> Iterator[Finding]:
    # A vendor's scanned `resource` differs from its profile's only if it lost a name to another vendor.
    written = {profile.name: profile.resource for profile in context.profiles}
    for vendor, _ in context.in_use():
        if vendor.profile.resource == written.get(vendor.name):
            continue
        for resource, owner in taken_resources(context.config, context.profiles).get(vendor.name, {}).items():
            evidence = f"{resource} is the resource of {owner}, so {vendor.name} does not offer it"
            remedy = f"If you want both, set vendors.{vendor.name}.resourceName or rename the other."
            yield Finding("resource-taken", "info", vendor.name, evidence, remedy)
