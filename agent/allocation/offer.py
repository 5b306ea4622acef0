"""What pods can ask for, and what a container is given for it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from msgspec import Struct

DRA_DRIVER = "dra.accelnode.io"
OWN_PREFIX = "accelnode-"
OWN_SOCKETS = f"{OWN_PREFIX}*.sock"


def filled(template: str, variables: Mapping[str, str]) -> str | None:
    """Formats the template. None if it names a variable that is not given."""
    try:
        return template.format_map(variables)
    except KeyError:
        return None


def environment(templates: Mapping[str, str], devices: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Fills each template for every device and joins the values with commas.

    A variable is left out if its template cannot be filled for some device.
    """
    every = list(devices)
    values = {key: [filled(template, each) for each in every] for key, template in templates.items()}
    return {
        key: ",".join(dict.fromkeys(filter(None, parts)))
        for key, parts in values.items()
        if None not in parts
    }


def joined(environments: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Merges environments, joining the distinct values of each variable with commas."""
    values: dict[str, dict[str, None]] = {}
    for key, value in (pair for each in environments for pair in each.items()):
        values.setdefault(key, {})[value] = None
    return {key: ",".join(parts) for key, parts in values.items()}


class Mount(NamedTuple):
    host_path: str
    container_path: str
    writable: bool = False


class OfferedDevice(Struct, frozen=True):
    id: str
    healthy: bool
    numa_node: int | None = None
    nodes: tuple[str, ...] = ()
    variables: Mapping[str, str] = {}  # for the resource's environment
    unit: str = ""  # the card or partition that it is a replica of, as CDI specs name it
    env: Mapping[str, str] = {}  # in a pool, whose NICs may be of vendors with different variables

    @property
    def card(self) -> str:
        """The card's PCI address, which all its replicas and partitions share."""
        return self.variables.get("address", "")


class Offer(Struct, frozen=True):
    """One resource: its device list, and all that Allocate needs to answer."""

    resource: str
    devices: Mapping[str, OfferedDevice]
    shared_nodes: tuple[str, ...] = ()
    mounts: tuple[Mount, ...] = ()
    env: Mapping[str, str] = {}  # templates, filled from the devices' `variables`
    affinity: Mapping[str, Mapping[str, int]] = {}  # between cards; more is nearer
    pack: bool = False  # fill one card's replicas before the next's
    yielded: bool = False  # another plugin serves the resource
    name: str = ""  # names its socket
    cdi_kind: str | None = None
    one_per_container: bool = False
    assigned: bool = False  # a scheduler chooses the cards, whichever ids the kubelet sends
    partial_env: Mapping[str, str] = {}  # extra `env` for a container that gets only some of the units
    renamed: Mapping[str, str] = {}  # a shared node -> its path in a container
    divided: bool = False  # the devices are chips or partitions, and those of a card belong together

    @property
    def healthy(self) -> int:
        return sum(device.healthy for device in self.devices.values())

    @property
    def pool_nodes(self) -> tuple[str, ...]:
        """The device nodes of a shared pool. Every pool slot has the nodes of all the pool's NICs."""
        return next((device.nodes for device in self.devices.values()), ())


class Assignment(Struct, frozen=True):
    """A scheduler's choice for one container."""

    ids: tuple[str, ...]
    env: Mapping[str, str] = {}
    mounts: tuple[Mount, ...] = ()


class AssignmentError(Exception):
    """The container must not start. The kubelet shows the message on its pod."""


class CdiDevice(Struct, frozen=True):
    names: tuple[str, ...]
    nodes: tuple[str, ...]
    whole: bool = True  # included in the CDI device `all`
    env: Mapping[str, str] = {}


class CdiHook(Struct, frozen=True):
    """A program of the host that the runtime runs once the container's mounts are made."""

    path: str
    arguments: tuple[str, ...]
    env: Mapping[str, str]


class CdiSpec(Struct, frozen=True):
    kind: str
    devices: tuple[CdiDevice, ...]
    shared_nodes: tuple[str, ...] = ()
    mounts: tuple[Mount, ...] = ()
    env: Mapping[str, str] = {}
    hooks: tuple[CdiHook, ...] = ()
    renamed: Mapping[str, str] = {}


class Claimable(Struct, frozen=True):
    """A card, or one of its chips or partitions, as Dynamic Resource Allocation knows it."""

    name: str
    address: str
    cdi_name: str
    trouble: str | None  # why it is unhealthy
    offered: bool = False
    attributes: Mapping[str, str | int] = {}
    mebibytes: int | None = None
    rdma_devices: tuple[str, ...] = ()
    env: Mapping[str, str] = {}
    partial_env: Mapping[str, str] = {}


class Prepared(Struct, frozen=True):
    """One device of a claim, as the kubelet is told of it."""

    name: str
    requests: tuple[str, ...]
    cdi_names: tuple[str, ...]
