"""Asks Docker for its CDI and runtime settings. cri-dockerd does not report them, and may be absent."""

from __future__ import annotations

import http.client
import socket
from contextlib import closing
from typing import Any

import msgspec
from msgspec import Struct

from agent.concurrency.threads import in_thread
from probes.root import HostRoot
from probes.runtime import Runtime

SOCKET = "/run/docker.sock"
_DEADLINE = 5.0
_MAX_BYTES = 4 << 20


class _Info(Struct, rename="pascal"):
    server_version: str
    default_runtime: str = ""
    runtimes: dict[str, Any] | None = None
    # Empty while CDI is off.
    cdi_directories: list[str] | None = msgspec.field(name="CDISpecDirs", default=None)


async def ask_docker(host: HostRoot, path: str | None = None) -> Runtime | None:
    return await in_thread(lambda: _ask(host, path or SOCKET)) if host.live else None


def _ask(host: HostRoot, path: str) -> Runtime | None:
    try:
        with closing(http.client.HTTPConnection("docker")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(_DEADLINE)
            connection.sock.connect(str(host.locate(path)))
            connection.request("GET", "/info")
            info = msgspec.json.decode(connection.getresponse().read(_MAX_BYTES), type=_Info)
    except (OSError, http.client.HTTPException, msgspec.DecodeError):
        return None
    return Runtime(
        "docker",
        info.server_version,
        path,
        cdi=bool(info.cdi_directories),
        cdi_directories=tuple(info.cdi_directories or ()),
        handlers=tuple(sorted(info.runtimes or ())),
        default_handler=info.default_runtime or None,
    )
