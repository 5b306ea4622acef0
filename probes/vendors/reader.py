"""What a vendor's own files can add to sysfs. The base class serves a vendor that has only a profile."""

from __future__ import annotations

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


class NodeOwner(Struct, frozen=True):
    uid: int = 0
    gid: int = 0
    mode: int = 0o666


class DriverInfo(Struct, frozen=True):
    version: str | None = None
    dmabuf: bool = False  # GPUDirect can do without a peer-memory module
    node_owner: NodeOwner | None = NodeOwner()  # None: the administrator manages the device nodes


class VendorReader:
    def identity(self, host: HostRoot, address: PciAddress) -> Identity:
        return Identity()

    def driver(self, host: HostRoot, kernel: Kernel, cards: list[Identity]) -> DriverInfo:
        return DriverInfo()

    def partitions(self, host: HostRoot, card: Identity) -> dict[str, tuple[int, ...]]:
        """The minors of each hardware partition's own nodes, by the name that the library gives it too."""
        return {}


def small_number(text: str | None) -> int | None:
    return int(text) if text and text.isascii() and text.isdigit() and len(text) <= 10 else None
