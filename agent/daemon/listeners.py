"""HTTP on two sockets: a read-only one on the network, and a root-only one for control."""

from __future__ import annotations

import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from agent.daemon.http_routes import Query, Reply, Routes
from agent.daemon.http_server import CLIENT_SECONDS, Server

__all__ = ["CONTROL_SOCKET", "Query", "Reply", "Routes", "listen_for_control", "listen_on_network"]

CONTROL_SOCKET = "control.sock"
_BACKLOG = 1024
_NETWORK_REQUEST_BYTES = 16 << 10
_CONTROL_REQUEST_BYTES = 64 << 10  # `clear-fault --all` names every card


@contextmanager
def listen_on_network(host: str, port: int, routes: Routes) -> Iterator[str]:
    """Yields the URL, with the port that the kernel chose if 0 was asked for."""
    with ExitStack() as stack:
        try:
            listener = stack.enter_context(socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            # Without it the kernel keeps an unread response long after we have closed the connection.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(CLIENT_SECONDS * 1000))
            listener.bind((host, port))
            listener.listen(_BACKLOG)
        except OSError as error:
            raise OSError(
                f"cannot listen on {host}:{port}: {error.strerror}; choose another with --listen"
            ) from None
        with closing(Server(listener, routes, _NETWORK_REQUEST_BYTES)):
            yield f"http://{f'[{host}]' if ':' in host else host or '0.0.0.0'}:{listener.getsockname()[1]}"


@contextmanager
def listen_for_control(run_dir: Path, routes: Routes) -> Iterator[None]:
    """Replaces the socket file and leaves it behind, so a new listener may start before the old one ends."""
    path = run_dir / CONTROL_SOCKET
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            path.unlink(missing_ok=True)
            listener.bind(str(path))
            path.chmod(0o600)  # nobody can connect before `listen`
            listener.listen(_BACKLOG)
        except OSError as error:
            raise OSError(f"cannot listen at {path}: {error.strerror or error}") from None
        with closing(Server(listener, routes, _CONTROL_REQUEST_BYTES)):
            yield
