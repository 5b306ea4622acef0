"""RDMA ports and the RDMA core's namespace mode."""

from __future__ import annotations

import re
from typing import Annotated

from msgspec import Struct

from probes.document import shaped
from probes.root import HostRoot, parse_integer

RDMA_DEVICES = "/sys/class/infiniband"
PEER_CLIENTS = "/sys/kernel/mm/memory_peers"
NAME_PATTERN = r"(?a)\w[-\w.]{0,62}"

RdmaName = Annotated[str, shaped(NAME_PATTERN, "an RDMA device's name, such as rxe0")]


class RdmaPort(Struct, frozen=True):
    device: str
    number: str
    state: str | None  # ACTIVE, INIT, DOWN...
    physical_state: str | None  # LinkUp, Polling, Disabled...
    link_layer: str | None
    rate: str | None

    @property
    def name(self) -> str:
        return f"{self.device}/{self.number}"

    @property
    def up(self) -> bool | None:
        return None if self.state is None else self.state.startswith("ACTIVE")

    @property
    def gigabits(self) -> float | None:
        """The rate in Gb/s. None unless the port is up, since a port that is down shows a rate too."""
        found = re.match(r"[0-9]{1,9}(\.[0-9]+)?(?= Gb/sec)", self.rate or "")
        return float(found[0]) if found and self.up else None


def read_ports(directory: HostRoot, device_glob: str = "*") -> tuple[RdmaPort, ...]:
    """The ports of the devices in `directory`: a function's `infiniband`, or /sys/class/infiniband."""
    ports = []
    for path in directory.glob(f"{device_glob}/ports/*"):
        (device, _, number), port = path.split("/"), directory.at(path)
        *states, link_layer, rate = port.texts(
            ("state", "phys_state", "link_layer", "rate"), needed=["state"]
        )
        state, physical = ((text or "").rpartition(": ")[2] or None for text in states)  # "4: ACTIVE"
        ports.append(RdmaPort(device, number, state, physical, link_layer, rate))
    return tuple(ports)


def read_partition_identity(port: HostRoot) -> tuple[str | None, list[str]]:
    """An InfiniBand port's GUID and PKeys, as a subnet manager names them. The table has 128 files."""
    gid = (port.text("gids/0") or "").replace(":", "")
    guid = f"0x{gid[16:]}" if re.fullmatch(r"[0-9a-f]{32}", gid) and int(gid[16:], 16) else None
    indexes = sorted(port.names("pkeys") or (), key=lambda name: (len(name), name))
    keys = (parse_integer(text, 16) or 0 for text in port.texts([f"pkeys/{index}" for index in indexes]))
    return guid, [f"0x{key:04x}" for key in keys if key & 0x7FFF]  # the top bit is only the membership


def namespaces_exclusive(host: HostRoot) -> bool | None:
    """Whether RDMA's netns mode is exclusive, where a pod sees only devices moved into its namespace."""
    return {"Y": False, "N": True}.get(host.text("/sys/module/ib_core/parameters/netns_mode") or "")
