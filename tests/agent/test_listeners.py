"""The network listener and the control socket, with slow, idle and malformed clients."""

import asyncio
import gzip
import os
import select
import socket
import threading
from concurrent.futures import Future
from contextlib import ExitStack, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.daemon import http_server
from agent.daemon.listeners import CONTROL_SOCKET, Reply, listen_for_control, listen_on_network
from tests.support.waiting import becomes, eventually

LARGE = bytes(12 << 20)  # more than the kernel buffers for one connection


class Served:
    """A listener on an event loop of its own."""

    def __init__(self, kind, directory, stack):
        self.kind, self.directory, self.stack = kind, directory, stack
        self.release, self.entered = threading.Event(), []
        self.routes = {
            ("GET", "/healthz"): lambda _: Reply(b"ok\n"),
            ("GET", "/status"): lambda query: Reply("".join(query.get("say", "")).encode()),
            ("GET", "/large"): lambda _: Reply(LARGE),
            ("GET", "/broken"): lambda _: 1 / 0,
            ("POST", "/slow"): self._slow,
        }
        started = Future()
        thread = threading.Thread(target=asyncio.run, args=[self._run(started)])
        thread.start()
        stack.callback(thread.join)
        self.loop, stop = started.result(20)
        stack.callback(self.loop.call_soon_threadsafe, stop.set)
        stack.callback(self.release.set)

    async def _run(self, started):
        stop = asyncio.Event()
        with ExitStack() as self.listening:
            self.listen()
            started.set_result((asyncio.get_running_loop(), stop))
            await stop.wait()

    def listen(self):
        if self.kind == "control":
            self.listening.enter_context(listen_for_control(self.directory, self.routes))
            self.address = str(self.directory / CONTROL_SOCKET)
        else:
            url = self.listening.enter_context(listen_on_network("127.0.0.1", 0, self.routes))
            self.address = "127.0.0.1", int(url.rpartition(":")[2])

    def on_loop(self, work):
        async def call():
            return work()

        return asyncio.run_coroutine_threadsafe(call(), self.loop)

    def connections(self):
        """Counts connections: one task each, not counting the main task and the one that runs this."""
        return self.on_loop(lambda: len(asyncio.all_tasks()) - 2).result()

    def _slow(self, _):
        self.entered.append(None)
        self.release.wait()
        return Reply(b"done")

    def send(self, data=b""):
        client = socket.socket(socket.AF_UNIX if self.kind == "control" else socket.AF_INET)
        self.stack.enter_context(client).connect(self.address)
        client.settimeout(20)
        client.sendall(data)
        return client

    def request(self, line):
        return self.send(f"{line} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())

    def ask(self, line):
        return answer(self.request(line))


def receive(client):
    data = bytearray()
    with client, suppress(ConnectionError):
        while piece := client.recv(1 << 20):
            data += piece
    return bytes(data)


def answer(client):
    head, _, body = receive(client).partition(b"\r\n\r\n")
    return int(head.split()[1]), body


def ready(clients, seconds=0):
    """How many of the clients have been answered or dropped."""
    poll = select.poll()
    for client in clients:
        poll.register(client, select.POLLIN)
    return len(poll.poll(seconds * 1000))


def descriptors():
    return len(os.listdir("/proc/self/fd"))


@pytest.fixture(params=["network", "control"])
def served(request, tmp_path_factory):
    with ExitStack() as stack:
        yield Served(request.param, tmp_path_factory.mktemp("run"), stack)


def test_routes_methods_and_compression(served):
    assert served.ask("GET /status?say=hello") == (200, b"hello")
    assert served.ask("HEAD /status?say=hello") == (200, b"")
    lines = "POST /healthz", "GET /other", "PUT /status", "GET /broken"
    assert [served.ask(line)[0] for line in lines] == [405, 404, 501, 500]
    client = served.send(b"GET /status?say=%s HTTP/1.1\nAccept-Encoding: gzip\n\n" % (b"a" * 2000))
    assert gzip.decompress(answer(client)[1]) == b"a" * 2000


def test_hundreds_of_slow_clients_cost_no_thread_and_keep_no_probe_out(served):
    threads, before = threading.active_count(), descriptors()
    clients = [served.send(b"GET /sta"[: index % 8]) for index in range(300)]
    assert served.ask("GET /healthz") == (200, b"ok\n")
    assert threading.active_count() <= threads
    assert descriptors() <= before + len(clients) + 128 + 2
    assert served.ask("GET /status?say=hello") == (200, b"hello")


def test_the_deadline_is_for_the_whole_request(served, monkeypatch):
    monkeypatch.setattr(http_server, "CLIENT_SECONDS", 0.1)
    client = served.on_loop(lambda: served.send(b"GET /healthz HTTP/1.1\r\nSlow: ")).result()

    def dropped():
        try:
            client.send(b"a")
        except ConnectionError:
            return True

    eventually(dropped, interval=0.01)


def test_a_client_that_does_not_read_is_dropped_at_the_deadline(served, monkeypatch):
    monkeypatch.setattr(http_server, "CLIENT_SECONDS", 0.1)
    # Sent before the listener accepts the connection.
    client = served.on_loop(lambda: served.request("GET /large")).result()
    eventually(lambda: ready([client]), interval=0.01)
    becomes(served.connections, 0, interval=0.01)
    assert len(receive(client)) < len(LARGE)


def test_only_so_many_answers_wait_for_their_readers(served, monkeypatch):
    monkeypatch.setattr(http_server, "_MOST_WRITING", 2)
    clients = [served.request("GET /large") for _ in range(3)]
    becomes(lambda: (ready(clients), served.connections()), (3, 2), seconds=8, interval=0.01)
    assert sorted(answer(client)[1] == LARGE for client in clients) == [False, True, True]


def test_a_busy_route_has_a_few_threads_and_holds_up_no_other(served):
    clients = [served.request("POST /slow") for _ in range(50)]
    becomes(lambda: (len(served.entered), ready(clients)), (4, 18), interval=0.01)
    assert (served.ask("GET /healthz")[0], served.ask("GET /status")[0]) == (200, 200)
    served.release.set()
    assert sorted(answer(client)[0] for client in clients) == [200] * 32 + [503] * 18


def test_a_frozen_loop_answers_no_probe(served):
    served.on_loop(lambda: served._slow({}))
    eventually(lambda: served.entered, interval=0.01)
    client = served.request("GET /healthz")
    assert not ready([client], 0.1)
    served.release.set()
    assert answer(client)[0] == 200


def test_a_request_past_the_limit_is_refused(served):
    limit = {"network": 16 << 10, "control": 64 << 10}[served.kind]
    assert served.ask(f"GET /status?say={'a' * (limit - 100)}")[0] == 200
    assert answer(served.send(b"a" * limit)) == (431, b"a request may have %d bytes\n" % limit)


@pytest.mark.parametrize("served", ["control"], indirect=True)
def test_any_bytes_end_their_connection_quietly(served, caplog):
    words = b"GET ", b"/status", b"//[", b"?say=%ff", b" HTTP/1.1", b" HTTP/9", b"\r\n", b"\n", b":", b"\xff"

    @given(st.lists(st.sampled_from(words)))
    def check(chosen):
        client = served.send(b"".join(chosen))
        client.shutdown(socket.SHUT_WR)
        receive(client)

    check()
    assert (served.ask("GET /healthz")[0], caplog.records) == (200, [])


@pytest.mark.parametrize("served", ["control"], indirect=True)
def test_the_control_socket_can_be_made_again_under_a_running_request(served):
    client = served.request("POST /slow")
    eventually(lambda: served.entered, interval=0.01)
    os.unlink(served.address)
    served.on_loop(lambda: (served.listening.close(), served.listen())).result()
    assert (served.ask("GET /healthz")[0], os.stat(served.address).st_mode & 0o777) == (200, 0o600)
    served.release.set()
    assert answer(client) == (200, b"done")
