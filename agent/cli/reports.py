"""Commands that only read."""

from __future__ import annotations

import math
import time
from typing import get_args

import click

from agent.cli import answers, render
from agent.cli.control import NoAgentError, agent_run_dir, agent_status
from agent.cli.options import check_vendors, option, output_option, with_settings
from agent.configuration.settings import Settings, SettingsError
from agent.daemon.reports import blind_spots
from agent.local.wait_files import EVERYTHING, objection
from agent.persistence.memory import uptime
from agent.state import Component
from probes.document import suggest
from probes.facts import HostFacts
from probes.kernel import read_kernel

_WAIT_POLL = 0.2


def warn_of_blind_spots(settings: Settings, facts: HostFacts) -> None:
    for warning in blind_spots(settings, facts):
        render.warn(warning)


@click.command()
@output_option
@answers.asks_agent
def probe(settings: Settings, output: str) -> int:
    """List the supported hardware. Needs no root."""
    answers.report(settings, "probe").show(output, render.draw_devices)
    return 0


@click.command()
@output_option
@answers.asks_agent
def labels(settings: Settings, output: str) -> int:
    """Print the labels that the agent publishes, or would publish."""
    answers.report(settings, "labels").show(output, render.draw_labels, tagged=False)
    return 0


@click.command()
@output_option
@answers.asks_agent
def status(settings: Settings, output: str) -> int:
    """Ask the agent how each component is doing. Exits 1 on an error, or unless all are ready or skipped."""
    answer = answers.status(settings)
    if answer.source == "host" and output != "table":  # a table already ends with this notice
        render.warn(f"{answer.why_not_agent}; this is what the host looks like now")
    answer.show(output, render.draw_status)
    return 0 if answer.source != "host" and answer.report.body["ready"] and not answer.has_error else 1


@click.command()
@click.argument("targets", nargs=-1, metavar="[VENDOR[.COMPONENT]]...")
@option("--timeout", type=click.FloatRange(min=0), metavar="SECONDS", help="Then exit 1.  [default: never]")
@with_settings
def wait(settings: Settings, targets: tuple[str, ...], timeout: float | None) -> int:
    """Block until drivers or components are ready. With no name, that is every driver."""
    names = [_check_target(settings, target) for target in targets] or [EVERYTHING]
    run_dir = agent_run_dir(settings)
    if run_dir is None:
        raise SettingsError("on a snapshot, give the --run-dir of the agent to wait for")
    give_up = time.monotonic() + (math.inf if timeout is None else timeout)
    while True:
        kernel = read_kernel(settings.host)
        pending = {name: why for name in names if (why := objection(run_dir, name, kernel, uptime()))}
        if not pending:
            return 0
        if time.monotonic() >= give_up:
            for name, why in pending.items():
                click.echo(
                    f"{name} is not ready: {render.printable(_agents_reason(settings, name, why))}", err=True
                )
            return 1
        time.sleep(_WAIT_POLL)


def _check_target(settings: Settings, target: str) -> str:
    vendor, dot, component = target.lower().partition(".")
    if target.lower() != EVERYTHING:
        check_vendors(settings, [vendor])
    if dot and component not in get_args(Component):
        raise SettingsError(f"unknown component {component!r}; {suggest(component, get_args(Component))}")
    return target.lower()


def _agents_reason(settings: Settings, name: str, otherwise: str) -> str:
    try:
        report = agent_status(settings)
    except NoAgentError as error:
        return f"{otherwise}, and {error}"
    if name == EVERYTHING:
        return str(report["condition"]["message"])
    vendor, _, component = name.partition(".")
    components = next((each["components"] for each in report["vendors"] if each["name"] == vendor), None)
    if components is None:
        return f"this host has no {vendor} card"
    verdict = components.get(component or "driver")
    if verdict is None:
        return f"{vendor} has no {component} component here"
    return (
        otherwise
        if verdict["state"] in ("ready", "skipped")
        else f"{verdict['message']}. {verdict['remedy']}".strip()
    )
