"""`accelnode cleanup`."""

from __future__ import annotations

import asyncio
from contextlib import ExitStack, suppress
from itertools import chain

import click

from agent.cli.control import NoAgentError, ask
from agent.cli.options import cluster_options, kubelet_options, option, with_settings
from agent.cli.render_layout import warn
from agent.cluster.api import Api, ApiError
from agent.configuration.settings import Settings
from agent.daemon.once import remembered
from agent.local.locks import LOCK, STATE_LOCK, host_lock
from agent.local.store import Store
from agent.maintenance.cleanup import clean_cluster, clean_host, clean_units
from probes.kernel import read_boot_id

_LOCK_PATIENCE = 60.0


@click.command()
@option("--dry-run", is_flag=True, help="List what would be removed.")
@cluster_options
@kubelet_options
@option("--cdi-dir", metavar="DIR", help="[default: /var/run/cdi]")
@with_settings
def cleanup(settings: Settings, dry_run: bool) -> int:
    """Remove what the agent has published and stored. Drivers stay loaded, and a running agent goes idle."""
    if settings.host.live and not settings.run_dir:
        raise OSError("only root can clean up")
    verb, count = "would remove" if dry_run else "removed", 0
    with ExitStack() as stack:
        if settings.run_dir and not dry_run:
            with suppress(NoAgentError):
                ask(settings, "POST", "/retire")
            state_dir = settings.state_dir if settings.state_dir and settings.state_dir.is_dir() else None
            stack.enter_context(host_lock(settings.run_dir, _LOCK_PATIENCE, state_dir=state_dir))
            if state_dir:
                stack.callback((state_dir / STATE_LOCK).unlink, missing_ok=True)
            stack.callback((settings.run_dir / LOCK).unlink, missing_ok=True)
        if settings.state_dir and (reload := Store(settings.state_dir).peek().reload):
            raise OSError(
                f"a reload was cut short at {reload.step}; finish it with `accelnode reload {reload.vendor}`"
            )
        if change := remembered(settings).in_boot(read_boot_id(settings.host)).boot.relayout:
            raise OSError(
                f"a MIG layout was cut short at {change.step}; finish it with `accelnode mig {change.name}`"
            )
        if settings.cluster:
            api = Api(settings.cluster.kubeconfig)
            try:
                for what in clean_cluster(api, settings.node_name, settings.config, dry_run=dry_run):
                    count += 1
                    click.echo(f"{verb} {what}")
            except ApiError as error:
                raise OSError(f"the Node {settings.node_name} is not clean yet: {error}") from None
        else:
            warn("without --kubeconfig, anything on the Node stays")
        for path in chain(
            asyncio.run(clean_units(settings, dry_run=dry_run)), clean_host(settings, dry_run=dry_run)
        ):
            count += 1
            click.echo(f"{verb} {path}")
    if not count:
        click.echo("There was nothing to remove.")
    return 0
