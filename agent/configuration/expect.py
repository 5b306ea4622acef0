"""What a node of some model should have, and how it is checked. docs/check.md is the reference."""

from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, to_builtins

from probes.document import Document, Section, shaped, suggest
from probes.profile import Profile
from probes.rdma import RdmaName
from probes.shapes import HexId, VendorName
from probes.vendors.clashes import is_left_out

MAX_ENTRIES = 64  # of one vendor's cards
# The keys of `cards[]` that only one role can meet.
_ROLES = {"ports": "nic"} | dict.fromkeys(
    ("pair", "copyGigabytes", "peerGigabytes", "rdmaGigabits"), "accelerator"
)
_PLURALS = {"nic": "NICs", "accelerator": "accelerators"}

Glob = Annotated[str, shaped(r"[^\0\n]{1,200}", "one line of at most 200 characters")]
Rate = Annotated[float, Meta(ge=0, le=100_000)]


class ExpectedCards(Section, frozen=True, omit_defaults=True, kw_only=True):
    """A set of identical cards. A field that is left out is not checked."""

    model: Glob | None = None
    device_id: HexId | None = None
    count: Annotated[int, Meta(ge=0, le=1000)]
    width: Annotated[int, Meta(ge=1, le=32)] | None = None
    ports: tuple[Rate, ...] = ()  # minimum Gb/s of each port; 0 for a port that may be down
    links: Annotated[int, Meta(ge=0, le=1000)] | None = None
    pair: Literal["PIX", "PXB", "PHB", "NODE", "SYS"] | None = None
    firmware: Glob | None = None
    copy_gigabytes: Rate | None = None  # this and the next two are minimum rates, per second
    peer_gigabytes: Rate | None = None
    rdma_gigabits: Rate | None = None

    def __post_init__(self) -> None:
        if not (self.model or self.device_id):
            raise ValueError("give a 'model', a 'deviceId' or both")


class ExpectedVendor(Section, frozen=True, omit_defaults=True):
    name: VendorName
    driver: Glob | None = None
    gpudirect: Literal["none", "dmabuf", "builtin", "peermem"] | None = None
    cards: tuple[ExpectedCards, ...] = ()

    def __post_init__(self) -> None:
        if len(self.cards) > MAX_ENTRIES:
            raise ValueError(f"more than the limit of {MAX_ENTRIES} entries in 'cards'")


class Expect(Section, frozen=True, omit_defaults=True):
    kernel: Glob | None = None
    vendors: tuple[ExpectedVendor, ...] = ()  # a list, so that a node group replaces it and does not merge

    def __post_init__(self) -> None:
        names: set[str] = set()
        for vendor in self.vendors:
            if vendor.name in names:
                raise ValueError(f"vendors: {vendor.name} is given twice")
            names.add(vendor.name)


def check_expected_vendors(expect: Expect, profiles: Sequence[Profile], document: Document) -> None:
    roles = {profile.name: {match.role for match in profile.pci.match} for profile in profiles}
    for vendor, place in zip(expect.vendors, document.places_of("expect.vendors"), strict=False):
        if is_left_out(vendor.name, profiles):
            continue
        if vendor.name not in roles:
            raise document.error(f"{place}.name", f"unknown vendor; {suggest(vendor.name, list(roles))}")
        for cards, entry in zip(vendor.cards, document.places_of(f"{place}.cards"), strict=False):
            for key in to_builtins(cards):
                if key in _ROLES and _ROLES[key] not in roles[vendor.name]:
                    cause = f"it is for {_PLURALS[_ROLES[key]]}, and {vendor.name} has none"
                    raise document.error(f"{entry}.{key}", cause)


class CheckConfig(Section, frozen=True):
    automatic: bool = False
    timeout_seconds: Annotated[float, Meta(ge=1, le=3600)] = 60.0
    rdma_device: RdmaName | None = None  # the NIC that jobs use, if not each accelerator's paired NIC
