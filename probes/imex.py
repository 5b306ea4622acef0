"""IMEX channels: device nodes through which the GPUs of several hosts share memory over NVLink."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from probes.document import Section
from probes.kernel import Kernel
from probes.nodes import DeviceNode, listed_nodes
from probes.profile import Node
from probes.root import HostRoot
from probes.vendors import module_of

ChannelId = Annotated[int, Meta(ge=0, le=(1 << 20) - 1)]  # it is the node's minor number


class Imex(Section, frozen=True, rename={"channel_ids": "channelIDs"}):
    channel_ids: Annotated[tuple[ChannelId, ...], Meta(max_length=64)] = ()
    required: bool = False


def channel_nodes(
    host: HostRoot, kernel: Kernel, vendor: str, wanted: Imex, count: int | None
) -> dict[int, DeviceNode]:
    """The configured channels' nodes, by channel. `count` is how many channels the driver reports."""
    names = module_of(vendor, "imex") if wanted.channel_ids else None
    if names is None:
        return {}
    nodes = {}
    for channel in sorted(set(wanted.channel_ids)):
        listed = Node(names.PATH, wanted.required, majors=(names.MAJOR,))
        (node,) = listed_nodes(host, kernel, [listed], channel)
        # A node that an earlier driver left behind may have the number of another device by now.
        if count is not None and channel >= count:
            node = replace(node, creatable=False, unserved=f"{names.COUNT_PARAMETER} is {count}")
        elif kernel.majors and names.MAJOR not in kernel.majors:
            node = replace(node, unserved=f"the driver has not registered {names.MAJOR}")
        nodes[channel] = node
    return nodes
