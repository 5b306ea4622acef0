"""`accelnode hold` and `release`."""

from __future__ import annotations

import time
from functools import partial

import click
import msgspec

from agent.cli import answers, render
from agent.cli.control import NoAgentError, amend_memory, ask
from agent.cli.options import check_vendors, duration, option
from agent.configuration.settings import Settings
from agent.daemon.once import remembered
from agent.decide.intents import EVERY_VENDOR, asked_holds, with_hold
from agent.persistence.memory import Hold
from agent.state import ShownHold
from probes.text import safe_name


def _set_hold(settings: Settings, name: str, hold: Hold | None) -> tuple[str, list[ShownHold]]:
    """Sets a hold, or ends it if `hold` is None. Returns the vendor's name and the holds now in force."""
    vendor = EVERY_VENDOR if name.lower() == EVERY_VENDOR else check_vendors(settings, [name])[0]
    try:
        holds = ask(
            settings, "POST", "/hold", vendor=vendor, hold=[msgspec.json.encode(hold)] if hold else []
        )
    except NoAgentError as error:
        amend_memory(settings, partial(with_hold, vendor=vendor, hold=hold), error)
        holds = None
    if holds is None:  # no agent runs, or it is of the first release, which answers null
        return vendor, list(asked_holds(remembered(settings), time.time()))
    return vendor, msgspec.convert(holds, list[ShownHold])


@click.command()
@click.argument("name", default=EVERY_VENDOR, metavar="[VENDOR]")
@option("--reason", default="no reason given", metavar="TEXT", help="Shown in `accelnode status`.")
@option(
    "--for", "seconds", type=duration, metavar="TIME", help="Such as 30m or 2h.  [default: until released]"
)
@answers.asks_agent
def hold(settings: Settings, name: str, reason: str, seconds: float | None) -> int:
    """Keep the agent off a driver, or off all: nothing is loaded, and its own handles are closed."""
    until = None if seconds is None else time.time() + seconds
    vendor, _ = _set_hold(settings, name, Hold(safe_name(" ".join(reason.split()))[:256], until))
    ending = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(until)) if until else "`accelnode release`"
    click.echo(f"{_subject(vendor)} is on hold until {ending}.")
    return 0


@click.command()
@click.argument("name", default=EVERY_VENDOR, metavar="[VENDOR]")
@answers.asks_agent
def release(settings: Settings, name: str) -> int:
    """End a hold, or all holds. Exits 1 if another still applies."""
    vendor, holds = _set_hold(settings, name, None)
    left = [each for each in holds if EVERY_VENDOR in (vendor, each.vendor) or each.vendor == vendor]
    for each in left:
        click.echo(f"{_subject(each.vendor)} is still held, by {each.by}: {render.printable(each.reason)}")
    if not left:
        click.echo(f"{_subject(vendor)} is released.")
    return int(bool(left))


def _subject(vendor: str) -> str:
    return "Every driver" if vendor == EVERY_VENDOR else vendor
