"""A device plugin with its own socket name and device ids. Usage: other_plugin.py RESOURCE NODE..."""

import asyncio
import sys
from pathlib import Path

from agent.allocation.offer import Offer, OfferedDevice
from agent.concurrency.tasks import Broadcast
from agent.kubelet.endpoint import Endpoint
from agent.kubelet.wire import call, device_plugin

DIRECTORY = Path("/var/lib/kubelet/device-plugins")
DEVICES = [OfferedDevice(f"id{index}", True, nodes=(path,)) for index, path in enumerate(sys.argv[2:])]
OFFER = Offer(sys.argv[1], {device.id: device for device in DEVICES})


async def serve():
    endpoint = Endpoint(DIRECTORY / "x.sock", OFFER, Broadcast(), lambda *_: None)
    await endpoint.start()
    request = device_plugin.RegisterRequest(version="v1beta1", endpoint="x.sock", resource=OFFER.resource)
    await call(DIRECTORY / "kubelet.sock", "/v1beta1.Registration/Register", request, device_plugin.Empty, 60)
    await asyncio.Event().wait()


asyncio.run(serve())
