"""`accelnode run`."""

from __future__ import annotations

import signal
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import click
from msgspec.structs import replace

from agent.cli.imports import importing
from agent.cli.options import cluster_options, kubelet_options, option, with_settings
from agent.configuration.schema import Config
from agent.configuration.settings import DEFAULT_LISTEN, DEFAULT_RUN_DIR, Settings, SettingsError
from agent.reporting.documents import Json
from probes import kernel_files
from probes.root import HostRoot


@click.command()
@cluster_options
@option("--listen", metavar="HOST:PORT", help=f"For metrics, health and status.  [default: {DEFAULT_LISTEN}]")
@kubelet_options
@option("--cdi-dir", metavar="DIR", help="Where CDI specs are written.  [default: /var/run/cdi]")
@option("--require-live", is_flag=True, help="Refuse a host root that is only a snapshot.")
@option("--or-sample", is_flag=True, help="Print the status; with no card here, run on a sample host.")
@with_settings
def run(settings: Settings, require_live: bool, or_sample: bool) -> int:
    """Run the agent: load, verify, label and serve until stopped."""
    signal.signal(signal.SIGHUP, lambda *_: None)  # ignored until the daemon installs its own handler
    kernel_files.start(wait=False)  # the helper process starts while the rest is imported
    with importing():
        from agent.daemon.process import run_daemon

    if require_live and not settings.host.live:
        sysfs = settings.host.locate("/sys")
        raise SettingsError(
            f"--require-live: {sysfs} is not a mounted sysfs; is the host's root mounted there?"
        )
    if not or_sample or settings.observer(hurried=True).observe().vendors:
        run_daemon(settings, _greet if or_sample else None)
        return 0
    from agent.snapshot.sample import write_sample

    with TemporaryDirectory(prefix="accelnode-sample-") as directory:
        click.echo(f"No supported card was found on this host. Running on a sample host in {directory}.\n")
        write_sample(Path(directory))
        # Made-up cards must reach no kubelet, cluster or file that the real host's agent uses.
        sample = replace(
            settings,
            host=HostRoot.open(directory),
            config=Config(),
            by_node=None,
            state_dir=None,
            run_dir=None if settings.run_dir == DEFAULT_RUN_DIR else settings.run_dir,
            kubelet=None,
            cluster=None,
            stated_places={},
            cdi_dir=None,
            config_path=None,
        )
        run_daemon(sample, _greet)
    return 0


def _greet(status: Json, url: str, run_dir: Path) -> None:
    from agent.cli import render

    click.echo()
    render.draw_status(status)
    click.echo(
        f"\nMetrics: {url}/metrics\nStatus:  {sys.argv[0]} status --run-dir {run_dir}\nStop with Ctrl-C."
    )
