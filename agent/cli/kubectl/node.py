"""The plugin's commands for one node. Each runs the command of the same name in that node's agent."""

from __future__ import annotations

import os
import secrets
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import click

from agent.cli import render, render_top, render_topology
from agent.cli.kubectl import client
from agent.cli.kubectl.agents import Agent
from agent.cli.kubectl.options import connection_options, node_argument, output_option
from agent.cli.render_layout import Json


def _show(node: str, output: str, draw: Callable[[Json], None], *command: str) -> int:
    agent = Agent.find(client.current(), node)
    status, report = agent.report(*command)
    with agent.drawing():
        render.emit(report, output, draw)
    return status


def _run_and_print(node: str, output: str, *command: str) -> int:
    status, said = Agent.find(client.current(), node).run("accelnode", *command)
    report = {"node": node, "ok": status == 0, "lines": said.decode(errors="replace").splitlines()}
    render.emit(report, output, _draw_lines)
    return status


def _draw_lines(report: Json) -> None:
    for line in report["lines"]:
        render.say(line)


@click.command()
@node_argument
@output_option
@connection_options
def doctor(node: str, output: str) -> int:
    """Say what is wrong on a node, and what fixes it. Exits 1 on an error."""
    return _show(node, output, render.draw_diagnosis, "doctor")


@click.command()
@node_argument
@output_option
@connection_options
def status(node: str, output: str) -> int:
    """Show how each component of a node is doing. Exits 1 unless all are well."""
    return _show(node, output, render.draw_status, "status")


@click.command()
@node_argument
@output_option
@connection_options
def topo(node: str, output: str) -> int:
    """Show a node's PCIe tree and accelerator-NIC pairs."""
    return _show(node, output, render_topology.draw, "topo")


@click.command()
@node_argument
@click.option("--interval", type=click.FloatRange(min=1), default=5.0, metavar="SECONDS", show_default=True)
@click.option("--once", is_flag=True, help="Print one table, as it does into a pipe.")
@output_option
@connection_options
def top(node: str, interval: float, once: bool, output: str) -> int:
    """Show the health, usage and pods of a node's devices, live."""
    if once or output in ("json", "yaml") or not sys.stdout.isatty():
        return _show(node, output, render_top.draw, "top")
    from rich.live import Live

    agent = Agent.find(client.current(), node)
    with Live(auto_refresh=False) as live, suppress(KeyboardInterrupt):
        while True:
            _, report = agent.report("top")
            with agent.drawing():
                live.update(render_top.view(report), refresh=True)
            time.sleep(interval)
    return 0


@click.command()
@node_argument
@click.argument("file", required=False, type=click.Path(dir_okay=False, path_type=Path))
@click.option("--keep-identifiers", is_flag=True, help="Leave serial numbers, MACs and host names in.")
@output_option
@connection_options
def snapshot(node: str, file: Path | None, keep_identifiers: bool, output: str) -> int:
    """Save what a node's probes read to FILE, for a bug report.  [default: NODE.tar.gz]"""
    file = file or Path(f"{node}.tar.gz")
    if not file.parent.is_dir():
        raise click.BadParameter(f"{file.parent} is not a directory", param_hint="FILE")
    agent = Agent.find(client.current(), node)
    remote = f"/tmp/accelnode-{secrets.token_hex(8)}{'.tar' if file.suffix.lower() == '.tar' else '.tar.gz'}"
    status, _ = agent.run("accelnode", "snapshot", remote, *["--keep-identifiers"] * keep_identifiers)
    if status:
        return status
    try:
        status, archive = agent.run("cat", remote)
    finally:
        agent.run("rm", "-f", remote)
    if status:
        return status
    with open(file, "wb", opener=partial(os.open, mode=0o600)) as saved:
        saved.write(archive)
    replaced = "" if keep_identifiers else " Serial numbers, MACs and host names are replaced."
    report = {"node": node, "file": str(file)}
    render.emit(report, output, lambda _: render.say(f"Saved {node} to {file}.{replaced}"))
    return 0


@click.command()
@node_argument
@click.argument("vendor", default="all", metavar="[VENDOR]")
@click.option("--reason", metavar="TEXT", help="Shown in `status`.")
@click.option("--for", "duration", metavar="TIME", help="Such as 30m or 2h.  [default: until released]")
@output_option
@connection_options
def hold(node: str, vendor: str, reason: str | None, duration: str | None, output: str) -> int:
    """Keep a node's agent off a driver, or off all."""
    options = (f"{flag}={value}" for flag, value in (("--reason", reason), ("--for", duration)) if value)
    return _run_and_print(node, output, "hold", *options, "--", vendor)


@click.command()
@node_argument
@click.argument("vendor", default="all", metavar="[VENDOR]")
@output_option
@connection_options
def release(node: str, vendor: str, output: str) -> int:
    """End a hold on a node, or all its holds. Exits 1 if another still applies."""
    return _run_and_print(node, output, "release", "--", vendor)


@click.command("clear-fault")
@node_argument
@click.argument("devices", nargs=-1, metavar="DEVICE...")
@click.option("--all", "everything", is_flag=True, help="Every device.")
@output_option
@connection_options
def clear_fault(node: str, devices: tuple[str, ...], everything: bool, output: str) -> int:
    """Return a node's devices to service, by PCI address or UUID."""
    if bool(devices) == everything:
        raise click.UsageError("name the devices, or give --all")
    return _run_and_print(node, output, "clear-fault", *["--all"] * everything, "--", *devices)
