"""A kubelet's side of the device-plugin API. It decodes by field number, without the agent's schema."""

import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet
from google.protobuf.wrappers_pb2 import BytesValue

_PLUGIN = "/v1beta1.DevicePlugin"


def _fields(message, number):
    return [each.data for each in UnknownFieldSet(Empty.FromString(message)) if each.field_number == number]


def _text(message, number):
    return b"".join(_fields(message, number)).decode()


def _first_field(value):
    return BytesValue(value=value).SerializeToString()


class _Plugin:
    def __init__(self, socket, on_list):
        self.channel = grpc.insecure_channel(f"unix:{socket}", [("grpc.use_local_subchannel_pool", 1)])
        self.devices = {}
        threading.Thread(target=self._watch, args=[on_list], daemon=True).start()

    def _watch(self, on_list):
        with suppress(grpc.RpcError, ValueError), self.channel:  # ValueError: the channel was closed
            for listing in self.channel.unary_stream(f"{_PLUGIN}/ListAndWatch")(b""):
                devices = {_text(each, 1): _text(each, 2) == "Healthy" for each in _fields(listing, 1)}
                on_list(devices)
                self.devices = devices
        self.devices = {}


class Kubelet:
    def __init__(self, root):
        self.root = root
        self.directory = root / "device-plugins"
        self.lists = deque()  # (resource, devices) for each ListAndWatch message
        self._plugins = {}
        self._servers = []

    @property
    def offers(self):
        """By resource and id, whether a device is healthy."""
        return {name: devices for name, plugin in dict(self._plugins).items() if (devices := plugin.devices)}

    def start(self):
        self.delete_sockets()
        pods = {"List": lambda *_: b"", "GetAllocatableResources": lambda *_: b""}
        self._serve(self.root / "pod-resources", "v1.PodResourcesLister", pods)
        self._serve(self.directory, "v1beta1.Registration", {"Register": self._register})

    def stop(self):
        while self._servers:
            server, handlers = self._servers.pop()
            server.stop(None).wait()
            handlers.shutdown()
        self.hang_up()

    def delete_sockets(self):
        for path in self.directory.glob("*.sock"):
            if path.name != "kubelet.sock":
                path.unlink(missing_ok=True)

    def hang_up(self):
        for name in list(self._plugins):
            self._plugins.pop(name).channel.close()

    def allocate(self, resource, device):
        """The device nodes that a container would get, or None if the plugin refuses."""
        with suppress(grpc.RpcError, ValueError):
            call = self._plugins[resource].channel.unary_unary(f"{_PLUGIN}/Allocate")
            (container,) = _fields(call(_first_field(_first_field(device.encode())), timeout=10), 1)
            return {_text(spec, 1) for spec in _fields(container, 3)}
        return None

    def _serve(self, directory, service, methods):
        directory.mkdir(parents=True, exist_ok=True)
        table = {name: grpc.unary_unary_rpc_method_handler(answer) for name, answer in methods.items()}
        handlers = ThreadPoolExecutor(1)
        server = grpc.server(handlers, [grpc.method_handlers_generic_handler(service, table)])
        server.add_insecure_port(f"unix:{directory}/kubelet.sock")
        server.start()
        self._servers.append((server, handlers))

    def _register(self, request, _):
        endpoint, resource = _text(request, 2), _text(request, 3)
        self._plugins[resource] = _Plugin(
            self.directory / endpoint, lambda devices: self.lists.append((resource, devices))
        )
        return b""
