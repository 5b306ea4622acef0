"""The client side of the daemon's control socket."""

from __future__ import annotations

import json
import socket
from collections.abc import Callable
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from agent.configuration.settings import DEFAULT_RUN_DIR, Settings
from agent.daemon.listeners import CONTROL_SOCKET
from agent.local.locks import host_lock
from agent.local.store import Store
from agent.persistence.memory import Memory
from agent.reporting.documents import Json

_DEADLINES = {"/status": 5.0, "/report": 15.0}
_WORK_DEADLINE = 120.0


class NoAgentError(Exception):
    pass


class RefusedError(OSError):
    """The agent declined the request. The message is the agent's reason."""


def agent_run_dir(settings: Settings) -> Path | None:
    """The run directory in which to look for the agent. None for a snapshot, unless --run-dir is given."""
    return settings.run_dir or (DEFAULT_RUN_DIR if settings.host.live else None)


def ask(settings: Settings, method: str, path: str, **query: object) -> Any:
    """Sends a request and returns the JSON reply. Raises NoAgentError, or RefusedError if it is declined."""
    target = f"{path}?{urlencode(query, doseq=True)}"
    run_dir = agent_run_dir(settings)
    if run_dir is None:
        raise NoAgentError("a snapshot has no agent unless --run-dir names one")
    address, connection = run_dir / CONTROL_SOCKET, HTTPConnection("localhost")
    with socket.socket(socket.AF_UNIX) as connection.sock:
        try:
            connection.sock.settimeout(_DEADLINES.get(path, _WORK_DEADLINE))
            connection.sock.connect(str(address))
            connection.request(method, target)
            response = connection.getresponse()
            body = response.read()
        except PermissionError:
            raise NoAgentError(f"only root may ask the agent at {address}") from None
        except (OSError, HTTPException):
            raise NoAgentError(f"no agent answers at {address}") from None
    if response.status == HTTPStatus.CONFLICT:
        raise RefusedError(body.decode(errors="replace"))
    if response.status == HTTPStatus.NOT_FOUND:
        raise NoAgentError(f"the agent at {address} is of an earlier release")
    if response.status != HTTPStatus.OK:
        raise NoAgentError(f"the agent at {address} says: {body.decode(errors='replace').strip()}")
    return json.loads(body)


def amend_memory(settings: Settings, change: Callable[[Memory], Memory], no_agent: NoAgentError) -> None:
    """Applies `change` to the state file while no agent runs, so that the next agent starts with it."""
    if not (settings.state_dir and settings.run_dir):
        raise OSError(str(no_agent))
    with host_lock(settings.run_dir, state_dir=settings.state_dir):
        store = Store(settings.state_dir)
        store.save(change(store.load()))


def agent_status(settings: Settings) -> Json:
    status: Json = ask(settings, "GET", "/status")
    return status
