"""The entry point. Exits 0 on success, 1 if the host is not as wanted, 2 on bad usage or configuration."""

from __future__ import annotations

import sys
from collections import UserDict
from importlib import import_module
from typing import Any, NoReturn

import click

from agent import __version__
from agent.cli.imports import importing

_MODULES = {  # by command, the module of agent.cli that defines it
    "probe": "reports",
    "load": "load",
    "labels": "reports",
    "run": "run",
    "status": "reports",
    "wait": "reports",
    "topo": "diagnose",
    "doctor": "diagnose",
    "snapshot": "diagnose",
    "expect": "check",
    "check": "check",
    "slurm": "slurm",
    "nccl": "slurm",
    "top": "devices",
    "clear-fault": "devices",
    "hold": "hold",
    "release": "hold",
    "reload": "reload",
    "mig": "mig",
    "cleanup": "cleanup",
    "cdi": "cdi",
    "runtime": "runtime",
    "cleanup-nodes": "cleanup_nodes",
    "sweep": "cleanup_nodes",  # the released name of cleanup-nodes, kept as an alias
    "config": "config",
}


class _Commands(UserDict[str, Any]):
    """Imports each command on first use, so that starting one does not pay for the others' imports."""

    def __getitem__(self, name: str) -> Any:
        with importing():
            return getattr(import_module(f"agent.cli.{self.data[name]}"), name.replace("-", "_"))


@click.group(
    commands=_Commands(_MODULES),
    context_settings={"max_content_width": 110, "help_option_names": ["-h", "--help"]},
)
@click.help_option("-h", "--help")
@click.version_option(__version__)
def accelnode() -> None:
    """Take this host's accelerators and RDMA NICs from the PCI bus to a pod.

    To try it: accelnode run --or-sample

    Every option is also a variable: --host-root is ACCELNODE_HOST_ROOT.
    """


def main(arguments: list[str] | None = None) -> NoReturn:
    with importing():
        from agent.configuration.settings import SettingsError
        from agent.local.locks import AgentRunningError
        from probes.document import DocumentError

    try:
        sys.exit(accelnode.main(arguments, prog_name="accelnode", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(130)
    except (DocumentError, SettingsError) as error:
        _fail(str(error), 2)
    except AgentRunningError as error:
        _fail(str(error), 1)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)


def slurm_health() -> NoReturn:
    """`accelnode slurm health` as a separate program: Slurm passes its HealthCheckProgram no arguments."""
    main(["slurm", "health", *sys.argv[1:]])


def _fail(message: str, status: int) -> NoReturn:
    from agent.cli.render_layout import print_error

    print_error(message)
    sys.exit(status)
