"""`accelnode topo`, `doctor` and `snapshot`. None of them changes the host."""

from __future__ import annotations

import os
from pathlib import Path

import click
from msgspec.structs import replace

from agent.cli import render, render_topology
from agent.cli.options import kubelet_options, option, output_option, with_settings
from agent.cli.reports import warn_of_blind_spots
from agent.daemon.once import look_once
from agent.local.files import write_atomically
from agent.report import diagnosis_json, probe_json, topology_json
from agent.settings import Settings, SettingsError
from agent.snapshot.archive import pack
from agent.snapshot.save import entries_of
from probes.recording import Recording
from probes.topology import work_out


@click.command()
@output_option
@with_settings
def topo(settings: Settings, output: str) -> int:
    """Show the PCIe tree, distances and accelerator-NIC pairs."""
    facts = settings.observer(hurried=True).observe()
    warn_of_blind_spots(settings, facts)
    topology = work_out(facts, settings.stated_places)
    unlisted = [str(p.device.address) for p in (*topology.accelerators, *topology.nics) if not p.stated]
    if settings.topology_file and unlisted:
        click.echo(f"warning: the topology file does not list {', '.join(unlisted)}", err=True)
    render.emit(topology_json(topology), output, render_topology.draw)
    return 0


@click.command()
@kubelet_options
@output_option
@with_settings
def doctor(settings: Settings, output: str) -> int:
    """Say why a pod cannot get its device or GPUDirect RDMA. Exits 1 on an error."""
    diagnosis = look_once(settings, ask_kubelet=True).state.diagnosis
    render.emit(diagnosis_json(diagnosis), output, render.draw_diagnosis)
    return int(any(finding.severity == "error" for finding in diagnosis.findings))


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@option("--keep-identifiers", is_flag=True, help="Leave serial numbers, MACs and host names in.")
@kubelet_options
@with_settings
def snapshot(settings: Settings, file: Path, keep_identifiers: bool) -> int:
    """Save what the probes read, for a bug report. --host-root takes FILE (.tar.gz or .tar)."""
    if not file.parent.is_dir() or (file.exists() and not file.is_file()):
        raise SettingsError(f"{file}: not a file in an existing directory")
    recording = Recording(settings.host.directory)
    host = replace(settings.host, recording=recording)
    look = look_once(replace(settings, host=host), ask_kubelet=True)
    for device in look.state.facts.devices:
        probe_json(host, device)  # for what it reads
    entries = entries_of(settings, recording, look, redact=not keep_identifiers)
    write_atomically(file, pack(entries, compress=file.suffix.lower() != ".tar"), durable=True)
    if settings.host.live and os.geteuid() != 0:
        click.echo("warning: without root, ACS and the kubelet's state are missing from it", err=True)
    replaced = "" if keep_identifiers else " Serial numbers, MACs and host names are replaced."
    click.echo(f"Saved {len(look.state.facts.devices)} devices to {file}.{replaced}")
    return 0
