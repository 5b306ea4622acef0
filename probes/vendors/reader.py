"""What a vendor's own files can add to sysfs. The base class serves a vendor that has only a profile."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from probes.kernel import Kernel
from probes.pci import PciAddress
from probes.root import HostRoot


class Identity(Struct, frozen=True):
    """What the driver says of one card."""

    uuid: str | None = None
    minor: int | None = None
    product: str | None = None
    refusal: str | None = None  # why the driver will not serve it
    final: bool = True  # False: the driver may know more later, so ask again
    firmware: str | None = None


class Partition(Struct, frozen=True):
    """A part of a card that a pod gets by itself, with nodes of its own."""

    id: str | None = None  # as the maker's plugin names it; None for the card's own id
    sysfs: str | None = None  # the directory below which `nodes.perDevice` looks; None for the function's


class Description(Struct, frozen=True):
    """What can change while a driver has the card."""

    attributes: Mapping[str, str] = {}  # docs/profiles.md lists the names that mean something to the agent
    partitions: tuple[Partition, ...] = ()  # none for a card that is whole
    pending: str | None = None  # why it is not usable yet
    # A message, if other programs share the card out so that no pod may have it whole.
    virtual: str | None = None


class NodeOwner(Struct, frozen=True):
    uid: int = 0
    gid: int = 0
    mode: int = 0o666


class DriverInfo(Struct, frozen=True):
    version: str | None = None
    dmabuf: bool = False  # GPUDirect can do without a peer-memory module
    node_owner: NodeOwner | None = NodeOwner()  # None: the administrator manages the device nodes
    # Of built-in peer memory. True: it has registered; False: this build has none; None: as the profile says.
    peer_client: bool | None = None
    imex_channels: int | None = None  # how many IMEX channels the driver has


class VendorReader:
    def identity(self, host: HostRoot, address: PciAddress) -> Identity:
        """The card's identity. Called until the answer is `final`, and again when a driver binds."""
        return Identity()

    def survey(self, host: HostRoot) -> Any:
        """What the driver lists of all its cards together. Read once in a scan, for `describe`."""
        return None

    def describe(self, function: HostRoot, address: PciAddress, survey: Any) -> Description:
        """Called in each scan for a bound accelerator. `function` is at the card's sysfs directory."""
        return Description()

    def driver(self, host: HostRoot, kernel: Kernel, cards: list[Identity]) -> DriverInfo:
        return DriverInfo()

    def partitions(self, host: HostRoot, card: Identity) -> dict[str, tuple[int, ...]]:
        """The minors of each hardware partition's own nodes, by the name that the library gives it too."""
        return {}


def small_number(text: str | None) -> int | None:
    return int(text) if text and text.isascii() and text.isdigit() and len(text) <= 10 else None
