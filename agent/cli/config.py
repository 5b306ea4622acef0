"""`accelnode config`."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, islice

import click

from agent.cli.imports import importing
from agent.cli.options import with_settings
from agent.config import Config
from agent.decide.mistakes.in_file import in_file
from agent.decide.mistakes.mistake import MAX_MISTAKES, Mistake
from agent.metrics.counters import read_counters
from agent.settings import Settings, SettingsError
from probes.text import safe_name


@click.group()
def config() -> None:
    """Work with the configuration."""


@config.command()
@with_settings
def check(settings: Settings) -> int:
    """Check the configuration file, the vendor profiles and the counters file.

    A setting that does nothing fails too, such as one that names a card which its vendor does not have here.
    """
    if settings.config_kept:
        raise SettingsError(
            f"{settings.config_path} has become empty or is gone, so {settings.config_text.source} stays in "
            "use. Restore it, or write {} to it for the defaults."
        )
    counters = settings.config.metrics.counters
    fields = [f"{each.field} ({each.type})" for each in read_counters(counters)] if counters else []
    if errors := _errors(settings):
        click.echo("\n".join(errors), err=True)
        return 2
    if counters:
        click.echo(f"{counters}: {', '.join(fields)}")
    click.echo(f"The configuration is valid. Vendors: {', '.join(p.name for p in settings.profiles)}.")
    return 0


def _errors(settings: Settings) -> list[str]:
    document = settings.config_text.document
    document.decode(Config)  # it learns each key's line
    errors: dict[str, str] = {}
    for each in islice(chain(in_file(settings.config, settings.profiles), _on_host(settings)), MAX_MISTAKES):
        cause = f"{each.cause}{'.' * (not each.cause.endswith('?'))} {each.remedy}"
        errors.setdefault(each.key, safe_name(f"error: {document.error(each.key, cause)}"))
    return list(errors.values())


def _on_host(settings: Settings) -> Iterator[Mistake]:
    """Looks at the host only for a file that names a card or a module."""
    vendors = settings.config.vendors.values()
    if not any(v.exclude or v.device_nodes or v.resource_by_model or v.module_parameters for v in vendors):
        return
    with importing():
        from agent.daemon.once import look_once
        from agent.decide.cards import remember_cards
        from agent.decide.mistakes.on_host import on_host

    look = look_once(settings)
    cards = remember_cards(look.memory, look.state.vendors, look.samples).cards
    yield from on_host(settings.config, look.state.facts, look.state.vendors, cards)
