"""The kubelet's gRPC messages, as far as we use them.

Only packages, services, methods, field numbers and types go on the wire, so a table of those is the whole
contract. It spares a build step, and generated code that is tied to one release of protobuf.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {
    "string": _Field.TYPE_STRING,
    "bool": _Field.TYPE_BOOL,
    "int32": _Field.TYPE_INT32,
    "int64": _Field.TYPE_INT64,
}
_MAX_REPLY_BYTES = 64 << 20  # a full node's pod list exceeds the default of 4 MiB


class Messages:
    """Message classes as attributes. A field is `number: "name type"`, and `type[]` repeats."""

    def __init__(self, package: str, **messages: dict[int, str]) -> None:
        file = descriptor_pb2.FileDescriptorProto(name=f"{package}.proto", package=package, syntax="proto3")
        for name, fields in messages.items():
            message = file.message_type.add(name=name)
            for number, declaration in fields.items():
                field_name, kind = declaration.split()
                label = _Field.LABEL_REPEATED if kind.endswith("[]") else _Field.LABEL_OPTIONAL
                kind = kind.removesuffix("[]")
                field = message.field.add(name=field_name, number=number, label=label)
                field.type = _SCALARS.get(kind, _Field.TYPE_MESSAGE)
                if kind not in _SCALARS:
                    field.type_name = f".{package}.{kind}"
        pool = descriptor_pool.DescriptorPool()
        pool.Add(file)
        for name in messages:
            setattr(
                self, name, message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{package}.{name}"))
            )

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)


device_plugin = Messages(
    "v1beta1",
    Empty={},
    Options={1: "pre_start_required bool", 2: "preferred_allocation bool"},
    RegisterRequest={1: "version string", 2: "endpoint string", 3: "resource string", 4: "options Options"},
    DeviceList={1: "devices Device[]"},
    Device={1: "id string", 2: "health string", 3: "topology Topology"},
    Topology={1: "nodes NumaNode[]"},
    NumaNode={1: "id int64"},
    PreferenceRequest={1: "containers Choice[]"},
    Choice={1: "available string[]", 2: "required string[]", 3: "size int32"},
    PreferenceResponse={1: "containers DeviceIds[]"},
    AllocateRequest={1: "containers DeviceIds[]"},
    DeviceIds={1: "ids string[]"},
    AllocateResponse={1: "containers Allocation[]"},
    Allocation={
        1: "env Pair[]",
        2: "mounts Mount[]",
        3: "devices DeviceSpec[]",
        4: "annotations Pair[]",
        5: "cdi_devices CdiDevice[]",
    },
    CdiDevice={1: "name string"},
    Pair={1: "key string", 2: "value string"},  # on the wire, a map is a list of these
    Mount={1: "container_path string", 2: "host_path string", 3: "read_only bool"},
    DeviceSpec={1: "container_path string", 2: "host_path string", 3: "permissions string"},
)

pod_resources = Messages(
    "v1",
    Empty={},
    PodList={1: "pods Pod[]"},
    Pod={1: "name string", 2: "namespace string", 3: "containers Container[]"},
    Container={1: "name string", 2: "devices Devices[]", 5: "claims Claim[]"},
    Claim={4: "devices ClaimedDevice[]"},
    ClaimedDevice={2: "driver string", 4: "name string"},
    Devices={1: "resource string", 2: "ids string[]"},
    Allocatable={1: "devices Devices[]"},
)


def channel_to(socket: Path) -> grpc.aio.Channel:
    options = [
        ("grpc.default_authority", "localhost"),  # the default is the socket's path, which servers may refuse
        ("grpc.max_receive_message_length", _MAX_REPLY_BYTES),
        ("grpc.use_local_subchannel_pool", 1),  # a shared one would keep a dead kubelet's back-off
        # While a server stops, transparent retries can spin until the deadline, taking hundreds of MiB.
        ("grpc.enable_retries", 0),
    ]
    return grpc.aio.insecure_channel(f"unix:{socket}", options)


async def call(socket: Path, method: str, request: Any, reply: Any, deadline: float) -> Any:
    async with channel_to(socket) as channel:
        stub = channel.unary_unary(method, type(request).SerializeToString, reply.FromString)
        return await stub(request, timeout=deadline)
