"""`accelnode mig`. The running agent does the work; without one, this process runs a temporary agent."""

from __future__ import annotations

import asyncio
from functools import partial
from typing import Any

import click
import msgspec

from agent.cli import render
from agent.cli.control import NoAgentError, amend_memory, ask
from agent.cli.options import cluster_options, kubelet_options, option, output_option, with_settings
from agent.cli.progress import follow
from agent.cli.reload import chosen_options, eviction_options, subject_here
from agent.cli.render_layout import warn
from agent.configuration.schema import ReloadOptions
from agent.configuration.settings import Settings, SettingsError
from agent.maintenance.layout.assess import Plan, assess
from agent.maintenance.layout.journal import obstacle
from agent.reporting.documents import Json
from probes.vendors import files_named, shipped


@click.command()
@click.argument("name", metavar="[LAYOUT]", required=False)
@option("--dry-run", is_flag=True, help="Print the plan and change nothing.")
@option("--forget", is_flag=True, help="Stop asking for the last command's layout.")
@eviction_options
@kubelet_options
@cluster_options
@output_option
@with_settings
def mig(
    settings: Settings, name: str | None, dry_run: bool, forget: bool, output: str, **choices: Any
) -> int:
    """Give the GPUs a MIG layout, moving only the pods on those that change.

    Without LAYOUT, show what each GPU has, and the layouts that there are for them.
    """
    vendor = next(each for each in files_named("mig_config.py") if each in shipped())
    if not settings.host.live:
        raise SettingsError(f"{settings.host.directory} is a snapshot, whose GPUs cannot be asked")
    if name == "":  # for example from an unset shell variable
        raise SettingsError("LAYOUT is empty: name one, or leave it out")
    if forget and (name or dry_run):
        raise SettingsError("--forget takes no LAYOUT and no --dry-run")
    if forget:
        return _forget(settings, vendor)
    options = chosen_options(settings, choices)
    command = partial(_ask, settings, vendor, name, options, dry_run, output)
    try:
        return command()
    except NoAgentError as error:
        if settings.run_dir is None:
            raise OSError(f"only root can read and change MIG layouts ({error})") from None
    # A temporary agent does not talk to the kubelet and cannot see which pods have a device, so assess here.
    subject = subject_here(settings, vendor)
    resumes = name and not dry_run and subject.memory.boot.relayout
    if not resumes:
        reason = obstacle(subject, name, dry_run=dry_run)
        plan = (
            Plan(vendor, name, objections=(reason,))
            if reason
            else asyncio.run(assess(subject, name, options)).plan
        )
        if dry_run or name is None or plan.objections:
            return _show(msgspec.to_builtins(plan), None, output, dry_run=dry_run)
    from agent.daemon.process import run_temporary_agent

    warn("no agent runs, so the layout will not be restored after a reboot")
    return run_temporary_agent(settings, vendor, command)


def _forget(settings: Settings, vendor: str) -> int:
    try:
        ask(settings, "POST", "/forget-layout", vendor=vendor)
    except NoAgentError as error:
        amend_memory(settings, lambda memory: memory.with_kept_layout(vendor, commanded=None), error)
    click.echo("No command asks for a layout any more. The Node's label or the configuration still may.")
    return 0


def _ask(
    settings: Settings, vendor: str, name: str | None, options: ReloadOptions, dry_run: bool, output: str
) -> int:
    query = {"vendor": vendor, "layout": name or [], "dryRun": "true" if dry_run else []}
    plan = ask(settings, "POST", "/layout", options=msgspec.json.encode(options), **query)
    status = ask(settings, "GET", "/layout", vendor=vendor)
    if dry_run or name is None:
        return _show(plan, status, output, dry_run=True)
    if plan["underWay"] == name:
        click.echo("That change is under way already.", err=True)
    elif plan["objections"]:
        return _show(plan, None, output, dry_run=False)
    elif output == "table":
        _draw({"plan": plan})
    return _follow(settings, vendor, name, output)


def _show(plan: Json, status: Json | None, output: str, *, dry_run: bool) -> int:
    render.emit({"plan": plan, **(status or {})}, output, _draw)
    if plan["objections"] and plan["layout"] and not dry_run:
        click.echo("Nothing was changed.", err=True)
    return int(bool(plan["objections"]))


def _draw(report: Json) -> None:
    plan, asked, verdict = report["plan"], report.get("asked"), report.get("verdict")
    lines = [
        f"{card['address']}  {card['now']}" + (f" -> {card['wanted']}" if card["wanted"] else "")
        for card in plan["cards"]
    ]
    if any(card["wanted"] for card in plan["cards"]):
        lines.append(f"Pods to move: {', '.join(plan['pods']) or 'none'}")
    elif plan["layout"] and not plan["objections"]:
        lines.append("Nothing to change.")
    if asked and asked["name"] != plan["layout"]:
        source = {"label": "the Node's label", "command": "a command", "config": "the configuration"}
        wins = ", which wins over a command" * bool(plan["layout"] and asked["by"] == "label")
        lines.append(f"Asked for: {asked['name']}, by {source[asked['by']]}{wins}")
    if not plan["layout"]:
        lines += [f"State: {verdict['state']}: {verdict['message']}"] if verdict else []
        lines += [f"Layouts: {', '.join(plan['names'])}"] if plan["names"] else []
    lines += (f"refused: {objection}" for objection in plan["objections"])
    click.echo("\n".join(map(render.printable, lines)))


def _follow(settings: Settings, vendor: str, name: str, output: str) -> int:
    def progress(status: Json) -> str | None:
        if not (verdict := status["verdict"]):
            return "waiting for the agent to start"
        return verdict["message"] if verdict["state"] == "waiting" else None

    status = follow("the change", partial(ask, settings, "GET", "/layout", vendor=vendor), progress)
    asked, verdict = status["asked"], status["verdict"]
    if not asked or asked["name"] != name:
        raise OSError(f"{name} is no longer asked for: {verdict['message']}")
    text = f"{'done' if verdict['state'] == 'ready' else 'failed'}: {verdict['message']}. {verdict['remedy']}"
    render.emit(verdict, output, lambda _: click.echo(render.printable(text.strip())))
    return int(verdict["state"] != "ready")
