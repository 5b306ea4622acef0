"""MIG devices that an administrator has created. The library names them; the kernel says that they exist."""

from __future__ import annotations

import re
import zlib

from msgspec import Struct

from agent.decide.label_text import sanitise
from agent.persistence.memory import Card
from probes.facts import Device
from probes.profile import Resource
from probes.readings import WHOLE

_LISTED = re.compile(r"(?a)(?<!\S)([\w/]+),([a-z0-9][-\w.+]{0,30}),(\w[-\w]{0,54})(?!\S)")


class Partition(Struct, frozen=True):
    uuid: str
    shape: str  # such as 1g.10gb
    nodes: tuple[str, ...]  # empty until they are usable

    @property
    def key(self) -> str:
        """A name such as 1g-10gb-5e0c7a11 that identifies the instance, whatever its position in a list.

        The shape is included, since the driver derives the UUID from the card and the placement alone, so an
        instance of another shape can get the same UUID.
        """
        digest = zlib.crc32(f"{self.uuid},{self.shape}".encode())
        return f"{re.sub('[^a-z0-9]+', '-', self.shape.lower())}-{digest:08x}"


def partitions_of(device: Device | None, card: Card) -> list[Partition] | None:
    """The card's MIG devices, or None if it is not partitioned."""
    existing = device.partitions if device else {}
    listing = card.traits.get("partitions", WHOLE)
    if listing == WHOLE and not existing:
        return None
    return [
        Partition(uuid, shape, tuple(node.path for node in nodes) if all(n.usable for n in nodes) else ())
        for name, shape, uuid in _LISTED.findall(listing)
        if (nodes := existing.get(name))
    ]


def partition_resource(resource: Resource, shape: str) -> str:
    """The resource of one shape under a `mixed` strategy, such as nvidia.com/mig-1g.10gb."""
    name = (resource.partition_name or "{shape}").format(shape=sanitise(shape.replace("+", ".")) or shape)
    return f"{resource.name.partition('/')[0]}/{name}"
