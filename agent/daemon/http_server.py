"""A small HTTP server on the event loop, in which no client can use up what another needs.

A connection is read, waits for its route, and is written to. Each stage has a deadline and a limit of its
own. Only a route takes a thread, so a slow client costs a descriptor and its buffer.
"""

from __future__ import annotations

import asyncio
import re
import socket
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from urllib.parse import urlsplit

from agent.concurrency.threads import from_thread
from agent.daemon.http_routes import Reply, Routes
from probes.slow_reads import start_thread

CLIENT_SECONDS = 10.0  # to send a whole request, to wait for a thread, and to take a whole answer
_ROUTE_SECONDS = 120.0  # a hold or a reload waits for the driver
_MOST_READING = 128
_MOST_WRITING = 16
_MOST_PER_ROUTE = 32  # running and waiting
_THREADS_PER_ROUTE = 4
_GRACE_SECONDS = 0.1  # a new connection has this long to send its request before a newer one may replace it
# Answered on the event loop, so that they wait for no thread, and fail if the loop freezes.
_PROBES = ("/healthz", "/readyz")
_END_OF_HEADERS = re.compile(rb"\n\r?\n")

_Task = asyncio.Task[None]


class Server:
    """Serves a listening socket until `close`. A request of more than `request_bytes` is refused."""

    def __init__(self, listener: socket.socket, routes: Routes, request_bytes: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._listener = listener
        self._routes = routes
        self._request_bytes = request_bytes
        self._reading: dict[_Task, float] = {}  # with the time of its accept; the oldest first
        self._writing: dict[_Task, None] = {}
        self._callers: Counter[tuple[str, str]] = Counter()
        self._threads: dict[tuple[str, str], asyncio.Semaphore] = defaultdict(
            partial(asyncio.Semaphore, _THREADS_PER_ROUTE)
        )
        # Keeps a route's thread from writing to a closed and reused descriptor.
        self._closing = threading.Lock()
        self._pause: asyncio.TimerHandle | None = None
        listener.setblocking(False)
        self._listen()

    def close(self) -> None:
        """Stops accepting and reading. A request that has been read still gets its answer."""
        if self._pause:
            self._pause.cancel()
        self._loop.remove_reader(self._listener.fileno())
        for task in self._reading:
            task.cancel()

    def _listen(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _pause_accepting(self, seconds: float) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._pause = self._loop.call_later(seconds, self._listen)

    def _accept(self) -> None:
        now = self._loop.time()
        if len(self._reading) >= _MOST_READING:
            oldest, since = next(iter(self._reading.items()))
            if now < since + _GRACE_SECONDS:
                self._pause_accepting(since + _GRACE_SECONDS - now)
                return
            del self._reading[oldest]
            oldest.cancel()
        try:
            connection, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):  # the client has left
            return
        except OSError:  # out of descriptors or memory
            self._pause_accepting(_GRACE_SECONDS)
            return
        connection.setblocking(False)
        task = self._loop.create_task(self._serve(connection))
        self._reading[task] = now
        # Not in `_serve`, which never runs if the task is cancelled before its first step.
        task.add_done_callback(partial(self._end, connection))

    def _end(self, connection: socket.socket, task: _Task) -> None:
        self._reading.pop(task, None)
        self._writing.pop(task, None)
        with self._closing:
            connection.close()

    async def _serve(self, connection: socket.socket) -> None:
        task = asyncio.current_task()
        assert task
        with suppress(OSError, ValueError):  # the client left, or sent no URL
            with _deadline(task, CLIENT_SECONDS):
                data = await self._read(connection)
            self._reading.pop(task, None)
            if not (answer := await self._answer(task, connection, data)):
                return
            if len(self._writing) >= _MOST_WRITING:
                oldest = next(iter(self._writing))
                del self._writing[oldest]
                oldest.cancel()
            self._writing[task] = None
            with _deadline(task, CLIENT_SECONDS):
                await self._loop.sock_sendall(connection, answer)
            self._writing.pop(task, None)

    async def _read(self, connection: socket.socket) -> bytes | None:
        """The request line and the headers, or None if they are too long. No route takes a body."""
        data = bytearray()
        while (room := self._request_bytes - len(data)) > 0:
            piece, searched = await self._loop.sock_recv(connection, room), max(len(data) - 2, 0)
            data += piece
            if _END_OF_HEADERS.search(data, searched) or (not piece and data.endswith(b"\n")):
                return bytes(data)
            if not piece:
                raise ConnectionAbortedError
        return None

    async def _answer(self, task: _Task, connection: socket.socket, data: bytes | None) -> bytes:
        """Runs the request's route, and returns the part of the response that is still to be sent."""
        from agent.daemon.http_request import Request  # http.server takes 8 ms to import

        if data is None:
            limit = f"a request may have {self._request_bytes} bytes\n".encode()
            return Request(b"GET / HTTP/1.0").format(Reply(limit, HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE))
        request = Request(data)
        if not request.accepted:
            return request.wfile.getvalue()
        path = urlsplit(request.path).path
        key = "GET" if request.command == "HEAD" else request.command, path
        if key not in self._routes:
            return request.format(self._no_route(path))
        if path in _PROBES:
            return request.answer(self._routes[key])
        if self._callers[key] >= _MOST_PER_ROUTE:
            return request.format(Reply(b"too many such requests\n", HTTPStatus.SERVICE_UNAVAILABLE))
        self._callers[key] += 1
        try:
            threads = self._threads[key]
            with _deadline(task, CLIENT_SECONDS):
                await threads.acquire()
            # A thread that is stuck keeps its place after its client has been dropped.
            work = start_thread(lambda: self._send_some(connection, request.answer(self._routes[key])))
            work.add_done_callback(lambda _: from_thread(self._loop, threads.release))
            with _deadline(task, _ROUTE_SECONDS):
                return await asyncio.wrap_future(work)
        finally:
            self._callers[key] -= 1

    def _send_some(self, connection: socket.socket, answer: bytes) -> bytes:
        """Sends what the socket takes, and returns the rest. Runs in the route's thread to save latency."""
        with self._closing, suppress(BlockingIOError):
            return answer[connection.send(answer) :]
        return answer

    def _no_route(self, path: str) -> Reply:
        known = ", ".join(" ".join(key) for key in self._routes)
        elsewhere = any(path == each for _, each in self._routes)
        status = HTTPStatus.METHOD_NOT_ALLOWED if elsewhere else HTTPStatus.NOT_FOUND
        return Reply(f"accelnode serves {known}\n".encode(), status)


@contextmanager
def _deadline(task: _Task, seconds: float) -> Iterator[None]:
    timer = task.get_loop().call_later(seconds, task.cancel)
    try:
        yield
    finally:
        timer.cancel()
