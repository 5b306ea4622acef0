"""Writes the man page and the shell completions, from the commands themselves.

Usage: manual.py DIRECTORY
"""

from __future__ import annotations

import inspect
import os
import re
import sys
import time
from collections.abc import Iterator
from importlib.metadata import metadata
from pathlib import Path

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

from agent.cli.main import accelnode
from agent.configuration.schema import DEFAULT_USAGE_DIR
from agent.configuration.settings import DEFAULT_CONFIG, DEFAULT_RUN_DIR, DEFAULT_STATE_DIR

Entry = tuple[str, str]  # a term and its description

EXIT_STATUS = {"0": "All is well.", "1": "The host is not as wanted.", "2": "Bad usage or configuration."}
FILES = {
    str(DEFAULT_CONFIG): "The configuration. It is optional.",
    str(DEFAULT_CONFIG.with_name("vendors.d")): "More vendor profiles.",
    "/etc/default/accelnode": "Variables for the service.",
    str(DEFAULT_STATE_DIR): "What outlives a reboot.",
    str(DEFAULT_RUN_DIR): "Wait files and the control socket.",
    DEFAULT_USAGE_DIR: "The usage logs of monitored pods.",
}


def escape(text: str) -> str:
    text = text.replace("\\", r"\e").replace("-", r"\-")
    return re.sub(r"(?m)^(?=[.'])", r"\\&", text)


def paragraphs(text: str | None) -> Iterator[str]:
    for index, paragraph in enumerate(filter(None, inspect.cleandoc(text or "").split("\n\n"))):
        if index:
            yield ".PP"
        if paragraph.startswith("\b\n"):  # click's mark for lines that must stay as they are
            yield from (".nf", escape(paragraph[2:]), ".fi")
        else:
            yield escape(paragraph)


def entries(rows: list[Entry]) -> Iterator[str]:
    for term, description in rows:
        yield from (".TP", rf"\fB{escape(term)}\fR", escape(description) or r"\&")


def options(context: click.Context) -> list[Entry]:
    flags = (each for each in context.command.get_params(context) if isinstance(each, click.Option))
    return [record for each in flags if (record := each.get_help_record(context))]


def leaves(context: click.Context) -> Iterator[click.Context]:
    if not isinstance(context.command, click.Group):
        yield context
        return
    for name, command in sorted(context.command.commands.items()):
        if not command.hidden:
            yield from leaves(click.Context(command, context, name))


def man_page(program: click.Group) -> Iterator[str]:
    project, root = metadata("accelnode"), click.Context(program, info_name="accelnode")
    commands = list(leaves(root))
    common = [each for each in options(commands[0]) if all(each in options(other) for other in commands)]
    date = time.strftime("%Y-%m-%d", time.gmtime(float(os.environ.get("SOURCE_DATE_EPOCH") or time.time())))

    yield f'.TH ACCELNODE 8 {date} "accelnode {project["Version"]}"'
    yield from (".SH NAME", rf"accelnode \- {escape(project['Summary'])}")
    yield from (".SH SYNOPSIS", r"\fBaccelnode\fR \fICOMMAND\fR [\fIOPTIONS\fR] [\fIARGS\fR]...")
    yield from (".SH DESCRIPTION", *paragraphs(program.help))
    yield from (".SH OPTIONS", "Every command takes these, after its name.", *entries(common))
    yield ".SH COMMANDS"
    for context in commands:
        usage = " ".join([context.command_path, *context.command.collect_usage_pieces(context)])
        yield from (f".SS {escape(usage)}", *paragraphs(context.command.help))
        yield from entries([each for each in options(context) if each not in common])
    yield from (".SH EXIT STATUS", *entries([*EXIT_STATUS.items()]))
    yield from (".SH FILES", *entries([*FILES.items()]))
    yield from (".SH SEE ALSO", r"\fBmodprobe\fR(8), \fBsystemctl\fR(1)")


def completions(program: click.Group) -> dict[str, str]:
    """Completion scripts by shell. They query the installed command, so they always know its subcommands."""
    scripts = {}
    for shell in (BashComplete, ZshComplete, FishComplete):
        completer = shell(program, {}, "accelnode", "_ACCELNODE_COMPLETE")
        scripts[shell.name] = completer.source_template % completer.source_vars()
    # CentOS 7's bash 4.2 refuses nosort. With `default`, an option's value completes as a path.
    scripts["bash"] = scripts["bash"].replace("-o nosort", "-o default")
    return scripts


def main(directory: Path) -> None:
    (directory / "accelnode.8").write_text("\n".join(man_page(accelnode)) + "\n")
    for shell, script in completions(accelnode).items():
        (directory / f"accelnode.{shell}").write_text(script)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
