"""Options that commands share. Each also has an ACCELNODE_* variable."""

from __future__ import annotations

import functools
import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, get_args

import click
from click.core import ParameterSource

from agent.configuration.schema import Config, LogFormat, LogLevel
from agent.configuration.settings import (
    DEFAULT_CONFIG,
    DEFAULT_RUN_DIR,
    DEFAULT_STATE_DIR,
    Settings,
    SettingsError,
    resolve,
)
from agent.reporting import logs
from modules import stuck
from probes.devices import is_sought
from probes.document import suggest

log = logging.getLogger(__name__)

Command = Callable[..., int]
Options = Mapping[str, str | None]

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_TIME_PART = r"([0-9]{1,6}(?:\.[0-9]+)?) ?([smhd]) ?"


def option(*flags: str, **settings: Any) -> Callable[[Command], Command]:
    long = next(flag for flag in flags if flag.startswith("--"))
    return click.option(*flags, envvar="ACCELNODE_" + long[2:].replace("-", "_").upper(), **settings)


def duration(text: str) -> float:
    """Parses a time such as 90s or 1h30m into seconds. A bare number means seconds."""
    parts = text.strip().lower()
    parts += "s" * parts.replace(".", "").isdecimal()
    seconds = sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(_TIME_PART, parts))
    if not re.fullmatch(f"(?:{_TIME_PART}){{1,4}}", parts) or seconds < 1:
        raise click.BadParameter(f"{text!r} is not a second or more, written like 90s, 15m or 1h30m")
    return seconds


def _choice(kind: object) -> click.Choice[str]:
    return click.Choice(get_args(kind), case_sensitive=False)


_COMMON = (
    option(
        "--host-root", metavar="DIR", help="The host's root, or a snapshot or archive of one.  [default: /]"
    ),
    option("--config", metavar="FILE", help=f"[default: {DEFAULT_CONFIG}, if it exists]"),
    option(
        "--vendors-dir", metavar="DIR", help="More vendor profiles.  [default: vendors.d beside the config]"
    ),
    option("--state-dir", metavar="DIR", help=f"What outlives a reboot.  [default: {DEFAULT_STATE_DIR}]"),
    option(
        "--run-dir", metavar="DIR", help=f"Wait files and the control socket.  [default: {DEFAULT_RUN_DIR}]"
    ),
    option(
        "--topology-file", metavar="FILE", help="An NCCL topology file, for a VM that hides its switches."
    ),
    option("--log-format", type=_choice(LogFormat), help="[default: plain]"),
    option("--log-level", type=_choice(LogLevel), help="[default: info]"),
)

output_option = option(
    "-o", "--output", type=click.Choice(["table", "json", "yaml"], case_sensitive=False), default="table"
)


def kubelet_options(command: Command) -> Command:
    root = option(
        "--kubelet-dir", metavar="DIR", help="The kubelet's --root-dir.  [default: /var/lib/kubelet]"
    )
    plugins = option("--device-plugin-dir", metavar="DIR", help="[default: /var/lib/kubelet/device-plugins]")
    return root(plugins(command))


def cluster_options(command: Command) -> Command:
    name = option("--node-name", metavar="NAME", help="This host's Node.  [default: the host name]")
    access = option(
        "--kubeconfig", metavar="FILE", help="[default: in a pod its service account, otherwise no cluster]"
    )
    return name(access(command))


def with_settings(command: Command, *, resolver: Callable[[Options], Settings] = resolve) -> Command:
    """Adds the common options, resolves them, and passes the `Settings` as the command's first argument."""

    @functools.wraps(command)
    def wrapper(**given: Any) -> int:
        shared = {name: given.pop(name) for name in ("config", *Config.__struct_fields__) if name in given}
        settings = resolver(shared)
        logs.configure(settings.log_format, settings.log_level)
        stuck.allow_moves(settings.host)
        if settings.by_node:
            from agent.daemon.once import as_last_chosen

            settings = as_last_chosen(settings)
        return command(settings, **given)

    decorated: Command = wrapper
    for decorate in reversed(_COMMON):
        decorated = decorate(decorated)
    return decorated


def config_argument(command: Command) -> Command:
    """Accepts a positional FILE in place of `--config FILE`. Put this decorator above `with_settings`."""

    @functools.wraps(command)
    def wrapper(file: str | None, config: str | None, **given: Any) -> int:
        if file == "":  # probably an unset shell variable; do not check the default file instead
            raise SettingsError("FILE is empty: name a file, or leave it out")
        flagged = click.get_current_context().get_parameter_source("config") is ParameterSource.COMMANDLINE
        if file and config and flagged and os.path.abspath(file) != os.path.abspath(config):
            raise SettingsError(f"give one configuration file, not both {file} and --config {config}")
        return command(config=file or config, **given)

    return click.argument("file", required=False, type=click.Path(readable=False))(wrapper)


def check_vendors(settings: Settings, names: Iterable[str]) -> list[str]:
    known = [profile.name for profile in settings.profiles]
    for name in names:
        if name.lower() not in known:
            raise SettingsError(f"unknown vendor {name!r}; {suggest(name, known)}")
    for profile in (each for each in settings.profiles if each.name in map(str.lower, names)):
        if not is_sought(profile, settings.config.vendors):
            log.warning("no such card is looked for until vendors.%s.enabled is true", profile.name)
    return [name.lower() for name in names]
