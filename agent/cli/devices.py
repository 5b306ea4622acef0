"""`accelnode top` and `clear-fault`."""

from __future__ import annotations

import sys
import time
from contextlib import suppress
from functools import partial

import click
from msgspec.structs import replace

from agent.cli import answers, render_top
from agent.cli.control import NoAgentError, amend_memory, ask
from agent.cli.options import option, output_option
from agent.cli.render_top import active_faults
from agent.configuration.settings import Settings, SettingsError
from agent.daemon.once import scan_once
from agent.daemon.reports import Report
from agent.decide.acceptance import results
from agent.decide.health import clear_faults
from agent.persistence.memory import Memory
from agent.reporting.documents import Json
from probes.pci import PciAddress


def _ask(settings: Settings) -> answers.Answer:
    answer = answers.status(settings)
    status = answer.report.body
    # A switch has no readings, and is listed only with a fault.
    devices = [
        device
        for vendor in status["vendors"]
        for device in vendor["devices"]
        if device["role"] in ("accelerator", "nic") or active_faults(device)
    ]
    body = {"devices": devices, "missing": status["missing"], "findings": status["findings"]}
    return replace(answer, report=Report(body))


@click.command()
@option("--interval", type=click.FloatRange(min=0.1), default=2.0, metavar="SECONDS", show_default=True)
@option("--once", is_flag=True, help="Print one table, as it does into a pipe.")
@output_option
@answers.asks_agent
def top(settings: Settings, interval: float, once: bool, output: str) -> int:
    """Show each device's health, usage and pods, live. A single table exits 1 on an error."""
    if once or output != "table" or not sys.stdout.isatty():
        answer = _ask(settings)
        answer.show(output, render_top.draw)
        return int(answer.has_error)
    from rich.live import Live

    with Live(auto_refresh=False) as live, suppress(KeyboardInterrupt):
        while True:
            answer = _ask(settings)
            caption = answer.origin if answer.source else ""
            live.update(render_top.view(answer.report.body, caption), refresh=True)
            time.sleep(interval)
    return 0


@click.command("clear-fault")
@click.argument("names", nargs=-1, metavar="DEVICE...")
@option("--all", "everything", is_flag=True, help="Every device.")
@answers.asks_agent
def clear_fault(settings: Settings, names: tuple[str, ...], everything: bool) -> int:
    """Return devices to service, by PCI address or UUID. A card that is missing is forgotten."""
    if bool(names) == everything:
        raise SettingsError("name the devices, or give --all")
    report = _ask(settings).report.body
    known = {each["address"]: each for each in (*report["devices"], *report["missing"])}
    addresses = [_find(name, known) for name in names] or list(known)
    missing = [card["address"] for card in report["missing"] if card["address"] in addresses]
    try:
        ask(settings, "POST", "/clear-fault", address=addresses, missing=missing)
    except NoAgentError as error:
        cleared = partial(clear_faults, addresses=frozenset(addresses), missing=frozenset(missing))
        amend_memory(settings, lambda _: cleared(_caught_up(settings)), error)
    for address in addresses:
        click.echo(f"{address}: {'forgotten' if address in missing else _cleared(known[address])}")
    switches = {
        each["address"] for each in report["devices"] if each["role"] == "switch" and not each["healthy"]
    }
    behind = [address for address in addresses if known[address].get("reason") == "switch-fault"]
    if behind and (left := sorted(switches - set(addresses))):
        click.echo(f"{', '.join(behind)} stays out until the switch {', '.join(left)} is cleared.", err=True)
        return 1
    return 0


def _caught_up(settings: Settings) -> Memory:
    """The stored memory, with the kernel log read to its end and the error counters recorded.

    Without that, the next agent would raise the cleared faults again.
    """
    scan = scan_once(settings)
    after = (scan.memory_after or scan.memory).boot
    return scan.memory.with_boot(faults=after.faults, log=after.log, counters=after.counters)


def _cleared(device: Json) -> str:
    stored = (code for code in results.CODES if code in device.get("findings", ()))
    if not (codes := [*active_faults(device), *stored]):
        return "had no fault"
    ongoing = any(fault["active"] and fault.get("ongoing") for fault in device["faults"])
    return f"cleared {', '.join(codes)}" + "; what a check still reports comes back" * ongoing


def _find(name: str, known: Json) -> str:
    for address, device in known.items():
        uuid = device.get("uuid")
        if PciAddress.parse(name) == PciAddress.parse(address) or (uuid and name.lower() == uuid.lower()):
            return address
    raise SettingsError(f"no device {name!r}; this host has {', '.join(known) or 'none'}")
