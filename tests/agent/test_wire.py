"""Calls to the kubelet, over a real socket."""

import asyncio
import gc
import time

import grpc
import pytest

from agent.concurrency.tasks import first_of
from agent.kubelet.wire import call, device_plugin, pod_resources
from tests.support.kubelet import _serve
from tests.support.waiting import becomes


@pytest.fixture
def socket(short_path):
    def refuse(_):
        raise ValueError("refused")

    def dawdle(_):
        time.sleep(1)
        return device_plugin.Empty()

    server = _serve(short_path / "socket", "test", Refuse=refuse, Dawdle=dawdle)
    yield short_path / "socket"
    server.stop(None).wait()


@pytest.fixture
def no_collector():
    """Disables the garbage collector, since an idle agent can go for hours without a full collection."""
    gc.disable()
    yield
    gc.enable()


def connections(socket):
    with open("/proc/net/unix", "rb") as table:
        rows = [line.split() for line in table]
    return sum(row[-1] == bytes(socket) for row in rows) - 1  # less the listening socket


@pytest.mark.parametrize(("method", "deadline"), [("Refuse", 20), ("Dawdle", 0.3)])
def test_a_call_that_fails_leaves_no_connection(socket, no_collector, method, deadline):
    async def fail():
        request = call(socket, f"/test/{method}", device_plugin.Empty(), device_plugin.Empty, deadline)
        with pytest.raises(grpc.aio.AioRpcError):
            await first_of(request, asyncio.Event().wait())
        await asyncio.to_thread(becomes, lambda: connections(socket), 0, 10)

    asyncio.run(fail())


def test_a_call_to_a_kubelet_that_is_stopping_fails_and_is_not_retried(short_path):
    """gRPC would retry without pause or limit, and keep the memory of each attempt until the deadline."""
    no_streams = bytes.fromhex("000006 04 00 00000000  0003 00000000")  # SETTINGS_MAX_CONCURRENT_STREAMS: 0
    go_away = bytes.fromhex("000008 07 00 00000000  00000000 00000000")

    async def refuse(_, writer):
        writer.write(no_streams)
        await asyncio.sleep(0.1)  # so that the call waits on this connection, unsent
        writer.write(go_away)
        writer.close()

    async def ask():
        async with await asyncio.start_unix_server(refuse, path := short_path / "kubelet.sock"):
            await call(path, "/v1.PodResourcesLister/List", pod_resources.Empty(), pod_resources.PodList, 10)

    with pytest.raises(grpc.RpcError) as failure:
        asyncio.run(ask())
    assert failure.value.code() == grpc.StatusCode.UNAVAILABLE
