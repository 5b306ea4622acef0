"""`accelnode config`."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import click

import probes
from agent.cli.imports import importing
from agent.cli.options import config_argument, with_settings
from agent.cli.render_layout import print_error
from agent.configuration.by_node import ByNode
from agent.configuration.groups import group_parts
from agent.configuration.schema import Config
from agent.configuration.settings import Settings, SettingsError
from agent.decide.mistakes.in_file import in_file
from agent.decide.mistakes.mistake import MAX_MISTAKES, Mistake
from agent.metrics.counters import read_counters
from agent.persistence.memory import NodeChoice
from probes.document import Document, DocumentError
from probes.text import last_line, safe_name
from probes.vendors import module_of, packages

_IMPORT_SECONDS = 30


@click.group()
def config() -> None:
    """Work with the configuration."""


@config.command()
@config_argument
@with_settings
def check(settings: Settings) -> int:
    """Check the configuration file, the vendor profiles and packages, and the counters file.

    FILE is the same as --config FILE.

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
        for error in errors:
            print_error(error)
        return 2
    if counters:
        click.echo(f"{counters}: {', '.join(fields)}")
    click.echo(f"The configuration is valid. Vendors: {', '.join(p.name for p in settings.profiles)}.")
    for note in settings.vendor_notes:
        click.echo(f"{safe_name(note.located)}.")
    if settings.by_node and settings.by_node.groups:
        click.echo(f"Node groups: {', '.join(group.name for group in settings.by_node.groups)}.")
    return 0


def _errors(settings: Settings) -> list[str]:
    document = settings.config_text.document
    document.decode(Config)  # decoding records each key's line, for the error messages
    by_node, base = settings.by_node, settings.as_written.config
    sources: list[tuple[str | None, Config, Document]] = [(None, base, document)]
    for group, (_, part) in zip(by_node.groups if by_node else (), group_parts(document), strict=True):
        part.decode(Config, base)
        sources.append((group.name, group.config, part))
    errors: dict[Mistake, str] = {}
    for name, config, source in sources:
        # Only the group that this host is in can be checked against its cards.
        here = _on_host(settings) if name == settings.choice.group else ()
        by_key: dict[str, Mistake] = {}
        for each in islice(chain(in_file(config, settings.profiles), here), MAX_MISTAKES):
            by_key.setdefault(each.key, each)
        for each in by_key.values():
            cause = f"{each.cause}{'.' * (not each.cause.endswith('?'))} {each.remedy}"
            errors.setdefault(each, str(source.error(each.key, cause)))  # groups inherit the base's errors
    found = [note.located for note in settings.vendor_notes if note.kind != "replaced"]
    found += _package_errors(settings)
    found += _layout_errors(config for _, config, _ in sources)
    found += [*errors.values(), *(_by_node_errors(by_node, document) if by_node else ())]
    return [safe_name(error) for error in dict.fromkeys(found)]


def _layout_errors(configs: Iterable[Config]) -> Iterator[str]:
    """Errors in the MIG layout files. Only `accelnode mig --dry-run` checks that a layout fits the cards."""
    files = {(name, each.mig_layouts.file) for config in configs for name, each in config.vendors.items()}
    for vendor, file in sorted((vendor, file) for vendor, file in files if file):
        try:
            if layouts := module_of(vendor, "mig_config"):
                layouts.read(Document.read(Path(file)))
        except DocumentError as error:
            yield str(error)


def _package_errors(settings: Settings) -> Iterator[str]:
    for profile in settings.profiles:
        if (folder := packages().folders.get(profile.name)) and not profile.standalone:
            yield from (f"the package {folder.distribution}: {cause}" for cause in _try_package(profile.name))


def _try_package(vendor: str) -> list[str]:
    command = [sys.executable, "-m", "probes.vendors.try_package", vendor]
    home = Path(probes.__file__).parents[1]  # as the working directory, `-m` searches it first
    try:
        ran = subprocess.run(command, cwd=home, input=b"", capture_output=True, timeout=_IMPORT_SECONDS)
    except subprocess.TimeoutExpired:
        return [f"importing its modules did not end in {_IMPORT_SECONDS} s"]
    lines = ran.stdout.decode(errors="replace").splitlines()
    if lines[-1:] == ["done"]:
        return lines[:-1]
    return [
        *lines,
        f"importing its modules ended Python with status {ran.returncode}. {last_line(ran.stderr)}",
    ]


def _by_node_errors(by_node: ByNode, document: Document) -> Iterator[str]:
    for index, (group, (place, _)) in enumerate(zip(by_node.groups, group_parts(document), strict=True)):
        if first := next((g for g in by_node.groups[:index] if set(g.selector) <= set(group.selector)), None):
            cause = f"{first.name} comes first and takes all its nodes. Put the narrower one first."
            yield str(document.error(f"{place}.selector", cause))
    for files in by_node.plugin_configs.values():
        yield from files.errors
    for name in (None, *(group.name for group in by_node.groups)):
        yield from by_node.recall(NodeChoice(group=name)).errors.values()


def _on_host(settings: Settings) -> Iterator[Mistake]:
    """Settings that do not fit this host. Scans it only if the configuration names a card or a module."""
    vendors = settings.config.vendors.values()
    if not any(v.exclude or v.device_nodes or v.resource_by_model or v.module_parameters for v in vendors):
        return
    with importing():
        from agent.daemon.once import scan_once
        from agent.decide.cards import remember_cards
        from agent.decide.mistakes.on_host import on_host

    scan = scan_once(settings)
    cards = remember_cards(scan.memory, scan.state.vendors, scan.samples).cards
    yield from on_host(settings.config, scan.state.facts, scan.state.vendors, cards)
