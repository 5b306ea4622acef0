"""The plugin's entry point. Exits 1 if a command fails or the cluster is unreachable, 2 on bad usage."""

from __future__ import annotations

import sys
from typing import NoReturn

import click

from agent import __version__
from agent.cli import render
from agent.cli.kubectl import check, fleet, node, rollout
from agent.cli.kubectl.client import PluginError
from agent.cli.kubectl.options import connection_options, without_switch_values

_COMMANDS = (
    *(fleet.nodes, fleet.outliers, check.check, rollout.rollout),
    *(node.doctor, node.status, node.topo, node.top, node.snapshot),
    *(node.hold, node.release, node.clear_fault),
)


@click.group(
    commands=_COMMANDS, context_settings={"max_content_width": 110, "help_option_names": ["-h", "--help"]}
)
@click.version_option(__version__, prog_name="kubectl accelnode")
@connection_options
def plugin() -> None:
    """Manage a cluster's accelnode agents.

    To find an unhealthy node: kubectl accelnode nodes

    Every command takes kubectl's connection flags, such as --context, --as and --server.
    """


def main() -> NoReturn:
    try:
        arguments = without_switch_values(sys.argv[1:])
        sys.exit(plugin.main(arguments, prog_name="kubectl accelnode", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(130)
    except PluginError as error:
        render.say(f"error: {error}", err=True)
    except OSError as error:
        render.say(f"error: {error.filename}: {error.strerror}", err=True)
    sys.exit(1)
