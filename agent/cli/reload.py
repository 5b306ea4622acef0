"""`accelnode reload`. The running agent does the work; without one, this process runs a temporary agent."""

from __future__ import annotations

import secrets
import shlex
from collections.abc import Mapping
from functools import partial
from typing import Any

import click
import msgspec

from agent.cli import render
from agent.cli.control import NoAgentError, ask
from agent.cli.options import (
    Command,
    check_vendors,
    cluster_options,
    duration,
    option,
    output_option,
    with_settings,
)
from agent.cli.progress import follow
from agent.cluster.api import Api
from agent.configuration.schema import ReloadOptions
from agent.configuration.settings import Settings, SettingsError
from agent.daemon.once import remembered, scan_once
from agent.maintenance.assess import Plan, Subject
from agent.reporting.documents import Json

_DOING = {
    "turn": "checking",  # the stored name of the first step, which waits for a Lease where one is needed
    "withdraw": "raising the wait flags and withdrawing the devices",
    "cordon": "cordoning",
    "evict": "evicting",
    "stop": "stopping services",
    "unload": "unloading",
    "install": "installing",
    "load": "loading",
    "start": "starting services",
    "verify": "verifying",
    "uncordon": "undoing our cordon",
    "finish": "finishing",
}


_EVICTION = (
    click.option(
        "--evict/--no-evict",
        envvar="ACCELNODE_EVICT",
        default=None,
        help="Evict the pods that use the devices, or wait for them.",
    ),
    option("--force", is_flag=True, default=None, help="Also evict pods that no controller would recreate."),
    option(
        "--delete-emptydir-data",
        "delete_empty_dir_data",
        is_flag=True,
        default=None,
        help="Also evict pods with an emptyDir.",
    ),
    option(
        "--timeout", "timeout_seconds", type=duration, metavar="TIME", help="For each step.  [default: 10m]"
    ),
)


def eviction_options(command: Command) -> Command:
    for decorate in reversed(_EVICTION):
        command = decorate(command)
    return command


def chosen_options(settings: Settings, choices: Mapping[str, Any]) -> ReloadOptions:
    """The configured maintenance options, overridden by the flags that were given."""
    configured = settings.config.maintenance
    return ReloadOptions(**{key: getattr(configured, key) if v is None else v for key, v in choices.items()})


@click.command()
@click.argument("name", metavar="VENDOR")
@option("--dry-run", is_flag=True, help="Print the plan and change nothing.")
@option("--cancel", is_flag=True, help="Back out before the unloading, or forget a reload that failed.")
@eviction_options
@click.option(
    "--drain/--no-drain",
    envvar="ACCELNODE_DRAIN",
    default=None,
    help="If that is not enough, drain the node.",
)
@click.option(
    "--install/--no-install",
    envvar="ACCELNODE_INSTALL",
    default=None,
    help="Run the vendor's installCommand, if it has one.",
)
@option("--pod-selector", metavar="LABELS", help="Drain only the pods that match.")
@cluster_options
@output_option
@with_settings
def reload(settings: Settings, name: str, dry_run: bool, cancel: bool, output: str, **choices: Any) -> int:
    """Replace a loaded driver by the installed one, moving only the pods that use it."""
    (vendor,) = check_vendors(settings, [name])
    options = chosen_options(settings, choices)
    if not (settings.host.live or dry_run or cancel):
        raise SettingsError(f"{settings.host.directory} is a snapshot, in which only --dry-run works")
    command = (
        partial(_cancel, settings, vendor, output)
        if cancel
        else partial(_reload, settings, vendor, options, dry_run, output)
    )
    try:
        return command()
    except NoAgentError as error:
        if dry_run:
            return _show(subject_here(settings, vendor).assess(options), output, dry_run=True)
        if settings.run_dir is None:
            raise OSError(f"only root can reload a driver ({error})") from None
    if not cancel and (plan := _refused_without_agent(settings, vendor, options)):
        return _show(plan, output, dry_run=False)
    from agent.daemon.process import run_temporary_agent

    return run_temporary_agent(settings, vendor, command)


def _refused_without_agent(settings: Settings, vendor: str, options: ReloadOptions) -> Plan | None:
    """The plan if it has objections, otherwise None.

    Assessed here because a temporary agent does not talk to the kubelet and cannot see which pods have a
    device.
    """
    memory = remembered(settings)
    if memory.reload is None:
        plan = subject_here(settings, vendor).assess(options)
        return plan if plan.objections else None
    if memory.reload.between("turn", "evict") and memory.node_labels is not None and not settings.cluster:
        raise OSError("a reload was cut short before its evictions; give --kubeconfig, or --cancel it")
    return None


def subject_here(settings: Settings, vendor: str) -> Subject:
    """Scans the host for what an assessment of `vendor` needs, when there is no agent to ask."""
    scan = scan_once(settings, ask_kubelet=True)
    if (found := scan.state.vendor(vendor)) is None:
        raise OSError(f"this host has no {vendor} card")
    api = Api(settings.cluster.kubeconfig) if settings.cluster else None
    return Subject(settings.host, settings.config, scan.state, scan.memory, *found, api, settings.node_name)


def _reload(settings: Settings, vendor: str, options: ReloadOptions, dry_run: bool, output: str) -> int:
    running = ask(settings, "GET", "/reload")["reload"]
    if running and running["vendor"] == vendor and not (running["stranded"] or dry_run):
        click.echo("A reload is under way already.", err=True)
        return _follow(settings, vendor, running["token"], output)
    token = f"command-{secrets.token_hex(4)}"
    answer = ask(
        settings,
        "POST",
        "/reload",
        vendor=vendor,
        options=msgspec.json.encode(options),
        token=[] if dry_run else token,
    )
    plan = msgspec.convert(answer, Plan)
    if dry_run or plan.objections:
        return _show(plan, output, dry_run=dry_run)
    if output == "table":
        _draw(answer)
    return _follow(settings, vendor, token, output)


def _cancel(settings: Settings, vendor: str, output: str) -> int:
    journal = ask(settings, "GET", "/reload")
    running, last = journal["reload"], journal["outcomes"].get(vendor)
    if running and running["vendor"] == vendor:
        ask(settings, "POST", "/cancel-reload")
        status = _follow(settings, vendor, running["token"], output)
        return status if ask(settings, "GET", "/reload")["reload"] else 0
    if not last or last["result"] == "done":
        raise OSError(f"no reload of {vendor} is under way")
    ask(settings, "POST", "/dismiss-reload", vendor=vendor)
    click.echo(f"The {last['result']} reload of {vendor} is forgotten.", err=True)
    return 0


def _show(plan: Plan, output: str, *, dry_run: bool) -> int:
    render.emit({"plan": msgspec.to_builtins(plan)}, output, lambda report: _draw(report["plan"]))
    if plan.objections and not dry_run:
        click.echo("Nothing was changed.", err=True)
    return int(bool(plan.objections))


def _draw(plan: Json) -> None:
    versions = (plan[key] or "unknown version" for key in ("loadedVersion", "newVersion"))
    lines = [
        f"{plan['vendor']}: {' -> '.join(versions)}",
        f"  Pods to move:      {', '.join(plan['pods']) or 'none'}",
        f"  Services, if up:   {', '.join(plan['services']) or 'none'}",
        f"  Modules to unload: {', '.join(plan['modules']) or 'none'}",
        *([f"  Install with:      {shlex.join(plan['install'])}"] if plan.get("install") else ()),
        *(f"refused: {objection}" for objection in plan["objections"]),
    ]
    click.echo("\n".join(map(render.printable, lines)))


def _follow(settings: Settings, vendor: str, token: str, output: str) -> int:
    def progress(answer: Json) -> str | None:
        running = answer["reload"]
        if not running or running["token"] != token or running["stranded"]:
            return None
        return f"{_DOING[running['step']]}: {running['progress']}".removesuffix(": ")

    outcome = follow("the reload", partial(ask, settings, "GET", "/reload"), progress)["outcomes"].get(vendor)
    if not outcome or outcome["token"] != token:
        raise OSError("the agent has no record of how the reload ended; see `accelnode status`")
    render.emit(
        outcome, output, lambda _: click.echo(render.printable(f"{outcome['result']}: {outcome['message']}"))
    )
    return int(outcome["result"] != "done")
