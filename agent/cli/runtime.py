"""`accelnode runtime`. Its machinery is imported late, so that other commands do not pay for it."""

from __future__ import annotations

import asyncio
import os
from typing import get_args

import click
from msgspec.structs import replace

from agent.cli.options import check_vendors, option, with_settings
from agent.cli.render_layout import warn
from agent.configuration.schema import RuntimeName
from agent.configuration.settings import Settings


@click.group()
def runtime() -> None:
    """Work with the container runtime."""


@runtime.command()
@option(
    "--runtime",
    "name",
    type=click.Choice(get_args(RuntimeName), case_sensitive=False),
    help="[default: the one that answers]",
)
@option("--config-file", metavar="FILE", help="The runtime's file.  [default: the one that it reads]")
@option("--socket", metavar="PATH", help="Where the runtime answers.  [default: the kubelet's choice]")
@option("--add-runtime", metavar="VENDOR", help="Also add this vendor's wrapper of runc.")
@option("--set-as-default", is_flag=True, help="Run every container through the vendor's runtime.")
@option("--no-cdi", is_flag=True, help="Only add the vendor's runtime.")
@option("--dry-run", is_flag=True, help="Print the diff and change nothing.")
@option("--restart", is_flag=True, help="Restart the runtime, verify, and roll back on failure.")
@option("--undo", is_flag=True, help="Take back accelnode's changes and keep those of others.")
@with_settings
def configure(
    settings: Settings,
    name: RuntimeName | None,
    config_file: str | None,
    socket: str | None,
    add_runtime: str | None,
    set_as_default: bool,
    no_cdi: bool,
    dry_run: bool,
    restart: bool,
    undo: bool,
) -> int:
    """Enable CDI, or add a vendor's runtime, in containerd, CRI-O or Docker."""
    from agent.cli.runtime_session import Session

    if undo and (add_runtime or set_as_default or no_cdi):
        raise click.UsageError("--undo takes back every change, so it takes no options that choose one")
    if (set_as_default or no_cdi) and not add_runtime:
        raise click.UsageError(f"{'--no-cdi' if no_cdi else '--set-as-default'} needs --add-runtime VENDOR")
    if not settings.host.live and not dry_run:
        warn(f"{settings.host.directory} is a snapshot, so nothing is changed")

    def absolute(path: str | None) -> str | None:
        here = os.getcwd() if settings.host.directory == "/" else "/"
        return path and os.path.normpath(os.path.join(here, path))

    config = settings.config.container_toolkit
    if name and config.runtime not in (None, name):
        config = replace(config, config_file=None, socket=None)  # these were configured for another runtime
    config = replace(
        config,
        runtime=name or config.runtime,
        config_file=absolute(config_file) or config.config_file,
        socket=absolute(socket) or config.socket,
        add_runtime=check_vendors(settings, [add_runtime])[0] if add_runtime else None,
        set_as_default=set_as_default,
    )
    session = Session(settings, config, dry_run=dry_run or not settings.host.live, restart=restart)
    return asyncio.run(session.run(undo=undo, cdi=not no_cdi))
