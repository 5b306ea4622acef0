"""Calls to the kubelet, over a real socket."""

import asyncio
import gc
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from agent.concurrency import first_of
from agent.kubelet.wire import call, device_plugin
from tests.support.waiting import becomes


@pytest.fixture
def socket(short_path):
    methods = {
        "Refuse": lambda _, context: context.abort(grpc.StatusCode.UNKNOWN, "refused"),
        "Dawdle": lambda *_: time.sleep(1),
    }
    handlers = {name: grpc.unary_unary_rpc_method_handler(each) for name, each in methods.items()}
    server = grpc.server(ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("test", handlers)])
    server.add_insecure_port(f"unix:{short_path}/socket")
    server.start()
    yield short_path / "socket"
    server.stop(None).wait()


@pytest.fixture
def no_collector():
    """An agent at rest can go for hours without a full collection."""
    gc.disable()
    yield
    gc.enable()


def connections(socket):
    with open("/proc/net/unix", "rb") as table:
        rows = [line.split() for line in table]
    return sum(row[-1] == bytes(socket) for row in rows) - 1  # one listens


@pytest.mark.parametrize(("method", "deadline"), [("Refuse", 20), ("Dawdle", 0.3)])
def test_a_call_that_fails_leaves_no_connection(socket, no_collector, method, deadline):
    async def fail():
        request = call(socket, f"/test/{method}", device_plugin.Empty(), device_plugin.Empty, deadline)
        with pytest.raises(grpc.aio.AioRpcError):
            await first_of(request, asyncio.Event().wait())
        await asyncio.to_thread(becomes, lambda: connections(socket), 0, 10)

    asyncio.run(fail())
