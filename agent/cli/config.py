"""`accelnode config`."""

from __future__ import annotations

import click

from agent.cli.options import with_settings
from agent.metrics.counters import read_counters
from agent.settings import Settings


@click.group()
def config() -> None:
    """Work with the configuration."""


@config.command()
@with_settings
def check(settings: Settings) -> int:
    """Check the configuration file, the vendor profiles and the counters file."""
    if counters := settings.config.metrics.counters:
        click.echo(
            f"{counters}: {', '.join(f'{each.field} ({each.type})' for each in read_counters(counters))}"
        )
    click.echo(f"The configuration is valid. Vendors: {', '.join(p.name for p in settings.profiles)}.")
    return 0
