"""A kubelet that notes when each device list arrives."""

import queue
import time
from contextlib import suppress

from agent.kubelet.wire import device_plugin as wire
from agent.kubelet.wire import grpc
from tests.support.kubelet import FakeKubelet, Plugin

GPUS = "nvidia.com/gpu"


class _TimedPlugin(Plugin):
    def __init__(self, socket, arrivals):
        self._arrivals = arrivals
        super().__init__(socket)

    def _read(self):
        with suppress(grpc.RpcError):
            for listing in self.stream:
                self._arrivals.put((time.perf_counter(), listing.devices))


class TimedKubelet(FakeKubelet):
    def __init__(self, root):
        super().__init__(root)
        self.start()

    def start(self):
        self._arrivals = queue.SimpleQueue()  # what an earlier kubelet was told does not count
        super().start()

    def told(self, healthy):
        """Waits for a list with that many healthy GPUs, and returns when it came."""
        while True:
            arrived, devices = self._arrivals.get(timeout=60)
            if sum(device.health == "Healthy" for device in devices) == healthy:
                return arrived

    def timer(self, method, request, reply):
        """A function that makes the call, and returns the seconds that it took."""
        stub = self.plugins[GPUS].channel.unary_unary(
            f"/v1beta1.DevicePlugin/{method}", type(request).SerializeToString, reply.FromString
        )

        def call():
            began = time.perf_counter()
            answer = stub(request, timeout=10)
            seconds = time.perf_counter() - began
            assert answer.containers
            return seconds

        return call

    def _register(self, data):
        request = wire.RegisterRequest.FromString(data)
        if earlier := self.plugins.get(request.resource):
            earlier.channel.close()
        arrivals = self._arrivals if request.resource == GPUS else queue.SimpleQueue()
        self.plugins[request.resource] = _TimedPlugin(self.directory / request.endpoint, arrivals)
        return wire.Empty()
