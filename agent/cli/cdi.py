"""`accelnode cdi generate`."""

from __future__ import annotations

import os
from collections.abc import Iterator

import click
from msgspec.structs import replace

from agent.allocation.offer import CdiSpec
from agent.cli import render
from agent.cli.options import check_vendors, option, output_option, with_settings
from agent.configuration.settings import Settings
from agent.daemon.once import scan_once
from agent.decide.diagnosis import driver_files
from agent.local.cdi import COMPATIBLE, publish_specs, spec_json, spec_path
from agent.state import VendorState


@click.group()
def cdi() -> None:
    """Work with Container Device Interface specs."""


@cdi.command()
@click.argument("names", nargs=-1, metavar="[VENDOR]...")
@option("--cdi-dir", metavar="DIR", help="Where to write.  [default: /var/run/cdi, which a reboot empties]")
@option(
    "--vendor-kinds", is_flag=True, help="Also write them under the vendors' names, such as nvidia.com/gpu."
)
@option("--dry-run", is_flag=True, help="Write nothing. With -o json, this prints the specs.")
@output_option
@with_settings
def generate(
    settings: Settings, names: tuple[str, ...], vendor_kinds: bool, dry_run: bool, output: str
) -> int:
    """Write a spec for each vendor's devices, for Podman and Docker. The agent keeps them current itself."""
    asked, state = check_vendors(settings, names), scan_once(settings).state
    specs: dict[str, CdiSpec | None] = {}
    lacking = dict.fromkeys(asked, "this host has no such card")
    for facts, vendor in zip(state.facts.vendors, state.vendors, strict=False):
        if vendor.name in asked or (not asked and vendor.components["driver"].state != "skipped"):
            specs[vendor.name], lacking[vendor.name] = vendor.cdi, vendor.components["driver"].message
            kind = settings.config.resource_name(facts.profile)
            if vendor_kinds and kind and not facts.profile.provides_rdma:
                specs[vendor.name + COMPATIBLE] = vendor.cdi and replace(vendor.cdi, kind=kind)
    directory = None if dry_run else settings.cdi_dir
    if directory:
        publish_specs(directory, specs)
    elif not dry_run:
        why = (
            "only root can write the runtime's directory"
            if settings.host.live and os.geteuid()
            else "this is a snapshot"
        )
        render.warn(f"nothing was written, because {why}; give --cdi-dir")
    report = [
        {"path": directory and str(spec_path(directory, name)), "spec": spec_json(spec)}
        for name, spec in specs.items()
        if spec
    ]
    render.emit({"specs": report}, output, render.draw_specs)
    written = (facts for facts in state.facts.vendors if specs.get(facts.name))
    for finding in (each for facts in written for each in driver_files.diagnose(facts, expected=True)):
        render.warn(f"{finding.evidence}. {finding.remedy}")
    for fault in (each for vendor in state.vendors if specs.get(vendor.name) for each in _faults(vendor)):
        render.warn(fault)
    lacking = {name: why for name, why in lacking.items() if not specs.get(name)}
    for name, why in lacking.items():
        render.warn(f"no spec for {name}: {why}")
    return int(bool(lacking) or not (directory or dry_run))


def _faults(vendor: VendorState) -> Iterator[str]:
    """A warning for each faulted card. Such a card stays in the spec, so that its containers can restart."""
    for each in (each for each in vendor.devices if each.healthy is False and each.device.role != "switch"):
        own = (finding.headline for finding in each.findings if finding.severity == "error")
        fault = next(own, f"{each.device.address}: {each.verdict.message}")
        yield f"{fault}. The spec does not keep containers off it; `accelnode doctor` says what to do."
