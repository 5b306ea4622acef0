"""A kubelet's side of the sockets, for fast tests. The lab has the real one."""

import base64
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from agent.kubelet.wire import device_plugin as wire
from agent.kubelet.wire import grpc, pod_resources


def _serve(socket, service, **methods):
    handlers = {
        name: grpc.unary_unary_rpc_method_handler(
            lambda request, _, answer=answer: answer(request).SerializeToString()
        )
        for name, answer in methods.items()
    }
    server = grpc.server(ThreadPoolExecutor(8), [grpc.method_handlers_generic_handler(service, handlers)])
    socket.parent.mkdir(parents=True, exist_ok=True)
    server.add_insecure_port(f"unix:{socket}")
    server.start()
    return server


class Plugin:
    """The kubelet's connection to one plugin."""

    def __init__(self, socket):
        self.channel = grpc.insecure_channel(f"unix:{socket}", [("grpc.use_local_subchannel_pool", 1)])
        self.options = self.call("GetDevicePluginOptions", wire.Empty(), wire.Options)
        self.lists = []
        self.stream = self.watch()
        self.connected = True
        threading.Thread(target=self._read, daemon=True).start()

    def watch(self):
        method = "/v1beta1.DevicePlugin/ListAndWatch"
        return self.channel.unary_stream(method, response_deserializer=wire.DeviceList.FromString)(b"")

    def _read(self):
        try:
            for listing in self.stream:
                self.lists.append(listing.devices)
        except grpc.RpcError:
            self.connected = False

    def call(self, method, request, reply):
        stub = self.channel.unary_unary(
            f"/v1beta1.DevicePlugin/{method}", response_deserializer=reply.FromString
        )
        return stub(request.SerializeToString(), timeout=10)

    def allocate(self, *ids):
        request = wire.AllocateRequest(containers=[{"ids": ids}])
        return self.call("Allocate", request, wire.AllocateResponse).containers[0]


class FakeKubelet:
    def __init__(self, root):
        self.root = root
        self.directory = root / "device-plugins"
        self.plugins, self.servers = {}, []
        self.held, self.allocatable = {}, {}  # resource -> ids, for the pod-resources API
        self.pods = {}  # pod name -> resource -> ids
        self.registrations = 0
        self.asked_for = []  # the resource of each registration, in order

    def start(self, *, with_pod_resources=True):
        """Like the real kubelet, deletes every socket in the directory, and only then listens."""
        for path in self.directory.glob("*.sock"):
            path.unlink(missing_ok=True)
        if with_pod_resources:
            self.serve_pod_resources()
        self.appeared = time.perf_counter()
        socket = self.directory / "kubelet.sock"
        self.servers.append(_serve(socket, "v1beta1.Registration", Register=self._register))

    def serve_pod_resources(self):
        self.servers.append(
            _serve(
                self.root / "pod-resources/kubelet.sock",
                "v1.PodResourcesLister",
                List=lambda _: pod_resources.PodList(pods=self._pods()),
                GetAllocatableResources=lambda _: pod_resources.Allocatable(
                    devices=self._rows(self.allocatable)
                ),
            )
        )

    def stop(self):
        while self.servers:
            self.servers.pop().stop(None).wait()
        while self.plugins:
            self.plugins.popitem()[1].channel.close()

    def other_plugin(self, name):
        self.servers.append(_serve(self.directory / name, "v1beta1.DevicePlugin"))
        return self.servers[-1]

    def checkpoint(self, resource, ids, nodes):
        specs = [{"container_path": node, "host_path": node} for node in nodes]
        answer = base64.b64encode(wire.Allocation(devices=specs).SerializeToString()).decode()
        entry = {"PodUID": "uid", "ResourceName": resource, "DeviceIDs": {"-1": ids}, "AllocResp": answer}
        data = {"PodDeviceEntries": [entry], "RegisteredDevices": {resource: None}}
        (self.directory / "kubelet_internal_checkpoint").write_text(json.dumps({"Data": data, "Checksum": 1}))

    def health(self, resource):
        plugin = self.plugins.get(resource)
        return {device.id: device.health for device in plugin.lists[-1]} if plugin and plugin.lists else None

    def _pods(self):
        pods = {"earlier": self.held, **self.pods}
        return [
            {"namespace": "team", "name": name, "containers": [{"name": "main", "devices": self._rows(held)}]}
            for name, held in pods.items()
        ]

    def _rows(self, ids):
        return [{"resource": resource, "ids": each} for resource, each in ids.items()]

    def _register(self, data):
        request = wire.RegisterRequest.FromString(data)
        assert request.version == "v1beta1"
        self.registrations += 1
        self.asked_for.append(request.resource)
        self.plugins[request.resource] = Plugin(self.directory / request.endpoint)
        return wire.Empty()
