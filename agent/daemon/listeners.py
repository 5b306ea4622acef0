"""HTTP on two sockets: a read-only one on the network, and a root-only one for control."""

from __future__ import annotations

import asyncio
import gzip
import os
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from msgspec import Struct

CONTROL_SOCKET = "control.sock"
_MAX_CLIENTS = 32


class Reply(Struct, frozen=True):
    body: bytes
    status: HTTPStatus = HTTPStatus.OK
    content_type: str = "text/plain; charset=utf-8"


Query = Mapping[str, list[str]]
Routes = Mapping[tuple[str, str], Callable[[Query], Reply]]  # by method and path; called in a thread


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def _answer(self) -> None:
        url = urlsplit(self.path)
        if route := self.server.routes.get(("GET" if self.command == "HEAD" else self.command, url.path)):
            reply = route(parse_qs(url.query))
        else:
            known = ", ".join(f"{method} {path}" for method, path in self.server.routes)
            elsewhere = any(path == url.path for _, path in self.server.routes)
            status = HTTPStatus.METHOD_NOT_ALLOWED if elsewhere else HTTPStatus.NOT_FOUND
            reply = Reply(f"accelnode serves {known}\n".encode(), status)
        body = reply.body
        self.send_response(reply.status)
        if len(body) > 1024 and "gzip" in self.headers.get("Accept-Encoding", ""):
            body = gzip.compress(body, compresslevel=1)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Type", reply.content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = _answer

    def handle(self) -> None:
        try:
            super().handle()
        except (OSError, ValueError):  # the client left, or sent no URL
            return

    def log_message(self, format: str, *args: Any) -> None:
        return


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = _MAX_CLIENTS
    timeout = 0

    def __init__(self, family: socket.AddressFamily, address: Any, routes: Routes) -> None:
        self.address_family = family
        self.routes = routes
        self._clients = threading.BoundedSemaphore(_MAX_CLIENTS)
        super().__init__(address, _Handler)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._clients.acquire(blocking=False)

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request_thread(request, client_address)
        finally:
            self._clients.release()


@contextmanager
def _serving(server: _Server) -> Iterator[None]:
    loop = asyncio.get_running_loop()
    # The loop accepts, so a frozen loop fails the liveness probe.
    loop.add_reader(server.fileno(), server.handle_request)
    try:
        yield
    finally:
        loop.remove_reader(server.fileno())
        server.server_close()


@contextmanager
def listen_on_network(host: str, port: int, routes: Routes) -> Iterator[str]:
    """Yields the URL, with the port that was given if 0 was asked for."""
    try:
        server = _Server(socket.AF_INET6 if ":" in host else socket.AF_INET, (host, port), routes)
    except OSError as error:
        raise OSError(
            f"cannot listen on {host}:{port}: {error.strerror}; choose another with --listen"
        ) from None
    with _serving(server):
        yield f"http://{f'[{host}]' if ':' in host else host or '0.0.0.0'}:{server.server_address[1]}"


@contextmanager
def listen_for_control(run_dir: Path, routes: Routes) -> Iterator[None]:
    path = run_dir / CONTROL_SOCKET
    path.unlink(missing_ok=True)
    mask = os.umask(0o177)
    try:
        server = _Server(socket.AF_UNIX, str(path), routes)
    except OSError as error:
        raise OSError(f"cannot listen at {path}: {error.strerror or error}") from None
    finally:
        os.umask(mask)
    with _serving(server):
        yield
