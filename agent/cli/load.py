"""`accelnode load`."""

from __future__ import annotations

import asyncio

import click

from agent.cli import render
from agent.cli.control import NoAgentError, amend_memory, ask
from agent.cli.options import check_vendors, option, output_option, with_settings
from agent.cli.reports import warn_of_blind_spots
from agent.configuration.settings import Settings
from agent.daemon.once import involved, load_once
from agent.local.locks import AgentRunningError
from agent.local.store import Store
from agent.reporting.documents import device_json, step_json, verdict_json
from modules.history import forgive


@click.command()
@click.argument("names", nargs=-1, metavar="[VENDOR]...")
@option("--dry-run", is_flag=True, help="Print the plan and change nothing.")
@option("--force", is_flag=True, help="Load peer memory even without an RDMA NIC.")
@output_option
@with_settings
def load(settings: Settings, names: tuple[str, ...], dry_run: bool, force: bool, output: str) -> int:
    """Load and verify drivers and peer memory, once."""
    asked = check_vendors(settings, names)
    state = asyncio.run(load_once(settings, asked, force=force, dry_run=dry_run))
    warn_of_blind_spots(settings, state.facts)
    vendors = involved(state, asked)
    steps = [step for step in state.steps if step.vendor in vendors]
    checked = [] if dry_run else [vendor for vendor in state.vendors if vendor.name in vendors]
    if not dry_run and settings.host.live:
        try:
            _tell_agent(settings, [step.module for step in steps if step.module])
        except (OSError, AgentRunningError) as error:
            render.warn(f"the agent may still hold these modules back: {error}")
    elif not dry_run and any(step.load for step in steps):
        render.warn(f"{settings.host.directory} is a snapshot, so nothing was loaded")
    report = {
        "modules": list(map(step_json, steps)),
        "devices": [
            device_json(each.device) | verdict_json(each.verdict) for v in checked for each in v.devices
        ],
    }
    render.emit(report, output, render.draw_load)
    absent = [name for name in asked if name not in vendors]
    if absent:
        render.warn(f"this host has no {' or '.join(absent)} card")
    modules_fine = all(step.verdict.done or (dry_run and step.load) for step in steps)
    return 0 if modules_fine and not absent and all(v.components["driver"].done for v in checked) else 1


def _tell_agent(settings: Settings, modules: list[str]) -> None:
    """Clears the modules' load history, so that neither this agent nor the next one holds them back."""
    try:
        ask(settings, "POST", "/forgive", module=modules)
    except NoAgentError as error:
        if settings.state_dir and Store(settings.state_dir).path.exists():
            amend_memory(
                settings, lambda old: old.with_boot(modules=forgive(old.boot.modules, modules)), error
            )
