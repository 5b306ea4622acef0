"""What pods can ask for, and what a container is given for it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

DRA_DRIVER = "dra.accelnode.io"
OWN_PREFIX = "accelnode-"
OWN_SOCKETS = f"{OWN_PREFIX}*.sock"


class Mount(NamedTuple):
    host_path: str
    container_path: str
    writable: bool = False


@dataclass(frozen=True)
class OfferedDevice:
    id: str
    healthy: bool
    numa_node: int | None = None
    nodes: tuple[str, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)  # for the resource's environment
    unit: str = ""  # the card or partition that it is a replica of, as CDI specs name it

    @property
    def card(self) -> str:
        """The same for all replicas and partitions of a card."""
        return self.variables.get("address", "")


@dataclass(frozen=True)
class Offer:
    """One resource: its device list, and all that Allocate needs to answer."""

    resource: str
    devices: Mapping[str, OfferedDevice]
    shared_nodes: tuple[str, ...] = ()
    mounts: tuple[Mount, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    affinity: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # between cards; more is nearer
    pack: bool = False  # fill one card's replicas before the next's
    yielded: bool = False  # another plugin serves the resource
    name: str = ""  # of its socket
    cdi_kind: str | None = None
    one_per_container: bool = False
    assigned: bool = False  # a scheduler chooses the cards, whichever ids the kubelet sends

    @property
    def healthy(self) -> int:
        return sum(device.healthy for device in self.devices.values())


@dataclass(frozen=True)
class Assignment:
    """A scheduler's choice for one container."""

    ids: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)
    mounts: tuple[Mount, ...] = ()


class AssignmentError(Exception):
    """The container must not start. The kubelet shows the message on its pod."""


@dataclass(frozen=True)
class CdiDevice:
    names: tuple[str, ...]
    nodes: tuple[str, ...]
    whole: bool = True  # part of `all`
    env: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class CdiSpec:
    kind: str
    devices: tuple[CdiDevice, ...]
    shared_nodes: tuple[str, ...] = ()
    mounts: tuple[Mount, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Claimable:
    """A card as Dynamic Resource Allocation knows it."""

    name: str
    address: str
    cdi_name: str
    trouble: str | None  # why it is unhealthy
    offered: bool = False
    attributes: Mapping[str, str | int] = field(default_factory=dict)
    mebibytes: int | None = None
    rdma_devices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Prepared:
    """One device of a claim, as the kubelet is told of it."""

    name: str
    requests: tuple[str, ...]
    cdi_names: tuple[str, ...]
