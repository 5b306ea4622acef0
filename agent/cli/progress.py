"""Follows work that the agent does for a command. Ctrl-C only stops watching: the work is in a journal."""

from __future__ import annotations

import time
from collections.abc import Callable

import click

from agent.cli import render
from agent.cli.control import NoAgentError
from agent.reporting.documents import Json

_POLL = 0.3
_AGENT_PATIENCE = 180.0  # how long to wait for the agent's supervisor to restart it


def follow(work: str, ask: Callable[[], Json], progress: Callable[[Json], str | None]) -> Json:
    """Prints each new line of `progress`. Returns the agent's first answer for which that is None."""
    said, heard_at = "", time.monotonic()
    while True:
        try:
            answer, heard_at = ask(), time.monotonic()
        except NoAgentError as error:
            if time.monotonic() - heard_at > _AGENT_PATIENCE:
                raise OSError(f"{error}; {work} goes on when an agent starts") from None
            line = "waiting for the agent to return"
        else:
            if (doing := progress(answer)) is None:
                return answer
            line = doing
        if line != said:
            click.echo(f"{time.strftime('%H:%M:%S')} {render.printable(said := line)}", err=True)
        time.sleep(_POLL)
