"""Options that the plugin's commands share."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from agent.fleet.keys import NAME_PATTERN

F = TypeVar("F", bound=Callable[..., Any])

# The flags of `kubectl options` that say how to reach a cluster. They are passed to kubectl unchanged.
_WITH_VALUE = (
    *("--kubeconfig", "--context", "--cluster", "--user", "--server", "--token", "--username", "--password"),
    *("--as", "--as-group", "--as-uid", "--as-user-extra", "--client-certificate", "--client-key"),
    *("--certificate-authority", "--tls-server-name", "--request-timeout", "--cache-dir", "--kuberc", "--v"),
)
_SWITCHES = ("--insecure-skip-tls-verify", "--disable-compression", "--match-server-version")
_SHORT = {"--server": ["-s"], "--v": ["-v"]}
_SHOWN = ("--kubeconfig", "--context")
_SWITCH_WITH_VALUE = re.compile(f"({'|'.join(_SWITCHES)})=(true|false)")


def _forward_flag(context: click.Context, option: click.Parameter, given: tuple[str, ...] | bool) -> None:
    flag = max(option.opts, key=len)
    words = [flag] * given if isinstance(given, bool) else [f"{flag}={value}" for value in given]
    context.meta.setdefault("flags", []).extend(words)


def _keep_namespace(context: click.Context, _: click.Parameter, given: str | None) -> None:
    if given:
        context.meta["namespace"] = check_name(given)


def check_name(name: str) -> str:
    """Validates and normalises a Node's, namespace's or vendor's name for use in a URL or a command."""
    bare = name.lower().removeprefix("node/")
    if not re.fullmatch(NAME_PATTERN, bare):
        raise click.BadParameter(f"{name!r} is not a name (lower case, digits, '-' and '.')")
    return bare


def without_switch_values(arguments: list[str]) -> list[str]:
    """Rewrites `--switch=true` as `--switch` and drops `=false`. kubectl accepts them; click does not."""
    found = [(each, _SWITCH_WITH_VALUE.fullmatch(each)) for each in arguments]
    return [switch[1] if switch else each for each, switch in found if not switch or switch[2] == "true"]


def connection_options(command: F) -> F:
    for flag in (*_WITH_VALUE, *_SWITCHES):
        kind: dict[str, Any] = {"is_flag": True} if flag in _SWITCHES else {"multiple": True}
        names = flag, *_SHORT.get(flag, ()), f"kubectl{flag.replace('-', '_')}"
        command = click.option(
            *names,
            **kind,
            hidden=flag not in _SHOWN,
            expose_value=False,
            callback=_forward_flag,
            help="As for kubectl.",
        )(command)
    return click.option(
        "-n",
        "--namespace",
        metavar="NAME",
        expose_value=False,
        callback=_keep_namespace,
        help="Where the agents run.  [default: found]",
    )(command)


output_option = click.option(
    "-o",
    "--output",
    type=click.Choice(["table", "wide", "json", "yaml"], case_sensitive=False),
    default="table",
)
selector_option = click.option(
    "-l", "--selector", default="", metavar="LABELS", help="Only the Nodes that match, such as pool=a."
)
node_argument = click.argument("node", type=check_name, metavar="NODE")
