"""Warms gRPC up before the kubelet starts, because at boot its first calls read its code from the disk."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

import grpc

from agent.allocation.offer import OWN_PREFIX, Offer, OfferedDevice
from agent.concurrency.tasks import Broadcast
from agent.kubelet.endpoint import Endpoint
from agent.kubelet.wire import call, channel_to
from agent.kubelet.wire import device_plugin as wire

_DEADLINE = 10.0
_SERVICE = "/v1beta1.DevicePlugin"


async def warm_up(directory: Path) -> None:
    """Makes a kubelet's first calls against a temporary socket, which is never registered."""
    socket, offer = directory / f"{OWN_PREFIX}warm-up.sock", Offer("", {"0": OfferedDevice("0", True, 0)})
    endpoint = Endpoint(socket, offer, Broadcast(), lambda *_: None)
    try:
        with suppress(OSError, grpc.RpcError):  # a kubelet that starts now deletes the socket
            await endpoint.start()
            await call(socket, f"{_SERVICE}/GetDevicePluginOptions", wire.Empty(), wire.Options, _DEADLINE)
            async with channel_to(socket) as channel:
                route, encode = f"{_SERVICE}/ListAndWatch", wire.Empty.SerializeToString
                watch = channel.unary_stream(route, encode, wire.DeviceList.FromString)
                await watch(wire.Empty(), timeout=_DEADLINE).read()
    finally:
        await endpoint.server.stop()
