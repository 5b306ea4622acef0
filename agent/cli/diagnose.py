"""`accelnode topo`, `doctor` and `snapshot`. None of them changes the host."""

from __future__ import annotations

import os
from pathlib import Path

import click
from msgspec.structs import replace

from agent.cli import answers, render, render_topology
from agent.cli.options import kubelet_options, option, output_option, with_settings
from agent.configuration.settings import Settings, SettingsError
from agent.daemon.once import scan_once
from agent.local.files import write_atomically
from agent.reporting.documents import probe_json
from agent.snapshot.archive import pack
from agent.snapshot.save import snapshot_entries
from probes.cpus import cpus_near, read_sockets
from probes.pci import PciAddress
from probes.recording import Recording
from probes.unknown_card import visit_card


@click.command()
@output_option
@answers.asks_agent
def topo(settings: Settings, output: str) -> int:
    """Show the PCIe tree, distances and accelerator-NIC pairs."""
    answers.report(settings, "topo").show(output, render_topology.draw)
    return 0


@click.command()
@kubelet_options
@output_option
@answers.asks_agent
def doctor(settings: Settings, output: str) -> int:
    """Say why a pod cannot get its device or GPUDirect RDMA. Exits 1 on an error."""
    answer = answers.report(settings, "doctor")
    answer.show(output, render.draw_diagnosis)
    return int(answer.has_error)


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@option("--keep-identifiers", is_flag=True, help="Leave serial numbers, MACs and host names in.")
@option("--card", "cards", multiple=True, metavar="ADDRESS", help="Add a card that has no profile yet.")
@kubelet_options
@with_settings
def snapshot(settings: Settings, file: Path, keep_identifiers: bool, cards: tuple[str, ...] = ()) -> int:
    """Save what the probes read, for a bug report. --host-root takes FILE (.tar.gz or .tar)."""
    if not file.parent.is_dir() or (file.exists() and not file.is_file()):
        raise SettingsError(f"{file}: not a file in an existing directory")
    recording = Recording(settings.host.directory)
    host = replace(settings.host, recording=recording)
    for card in cards:
        if not ((address := PciAddress.parse(card)) and visit_card(host, address)):
            raise SettingsError(
                f"--card: {card!r} is no address on this host's PCI bus; `lspci -D` lists them"
            )
    scan = scan_once(replace(settings, host=host), ask_kubelet=True)
    # These results are unused: the calls record the files that `probe` and `slurm gres` read.
    for device in scan.state.facts.devices:
        probe_json(host, device, old=str(device.address) in scan.state.facts.silent_cards)
    read_sockets(host)
    for place in scan.state.diagnosis.topology.accelerators:
        cpus_near(host, place.device.function, place.numa_node)
    entries = snapshot_entries(settings, recording, scan, redact=not keep_identifiers)
    write_atomically(file, pack(entries, compress=file.suffix.lower() != ".tar"), durable=True, mode=0o600)
    if settings.host.live and os.geteuid() != 0:
        render.warn("without root, ACS and the kubelet's state are missing from it")
    replaced = "" if keep_identifiers else " Serial numbers, MACs and host names are replaced."
    count = len(scan.state.facts.devices)
    saved = [f"{count} device{'s' * (count != 1)}"] * bool(count or not cards)
    saved += (f"{card} with the cards like it" for card in cards)
    click.echo(f"Saved {' and '.join(saved)} to {file}.{replaced}")
    return 0
