"""The floor: a grpcio asyncio device plugin that returns constants. Usage: floor DIRECTORY"""

import asyncio
import sys

from agent.kubelet.wire import device_plugin as wire  # in the place of generated code
from agent.kubelet.wire import grpc

IDS = [f"GPU-aaaaaaaa-0000-4000-8000-{index:012x}" for index in range(8)]
NODES = "/dev/nvidia0", "/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"
ALLOCATION = {
    "env": [{"key": "NVIDIA_VISIBLE_DEVICES", "value": IDS[0]}],
    "devices": [{"container_path": node, "host_path": node, "permissions": "rw"} for node in NODES],
}


def constant(request_type, reply):
    async def handle(request, context):
        return reply

    return grpc.unary_unary_rpc_method_handler(handle, request_type.FromString, type(reply).SerializeToString)


async def list_and_watch(request, context):
    yield wire.DeviceList(devices=[{"id": name, "health": "Healthy"} for name in IDS]).SerializeToString()
    await asyncio.Event().wait()


async def serve(directory):
    handlers = {
        "GetDevicePluginOptions": constant(wire.Empty, wire.Options(preferred_allocation=True)),
        "Allocate": constant(wire.AllocateRequest, wire.AllocateResponse(containers=[ALLOCATION])),
        "GetPreferredAllocation": constant(
            wire.PreferenceRequest, wire.PreferenceResponse(containers=[{"ids": IDS[:2]}])
        ),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
    }
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", handlers)]
    )
    server.add_insecure_port(f"unix:{directory}/floor.sock")
    await server.start()
    async with grpc.aio.insecure_channel(f"unix:{directory}/kubelet.sock") as channel:
        request = wire.RegisterRequest(version="v1beta1", endpoint="floor.sock", resource="nvidia.com/gpu")
        await channel.unary_unary("/v1beta1.Registration/Register")(request.SerializeToString())
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1]))
