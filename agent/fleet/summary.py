"""The Node annotation that has a node's inventory and findings. docs/fleet.md is its reference.

Fields are only added within a format version, and a reader ignores those that it does not know.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Literal, get_args

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from probes.document import Section

FORMAT_VERSION = 1
MAX_BYTES = 4096

NodeHealth = Literal["failed", "degraded", "ok"]  # the worst first
Count = Annotated[int, Meta(ge=0, le=1_000_000)]
Namespace = Annotated[str, Meta(pattern=r"\A[a-z0-9][-a-z0-9]{0,62}\Z")]  # it goes into a URL


class Cards(Section, frozen=True, omit_defaults=True):
    """A vendor's cards that agree in all of these fields."""

    model: str
    role: str
    count: Count  # 0 for a model whose cards are all missing
    firmware: str | None = None
    width: Count | None = None  # of the PCIe link. Its speed is left out, as an idle card lowers that.
    ports: tuple[Count | None, ...] = ()  # Gb/s; 0 is down, and None unknown


class Vendor(Section, frozen=True, omit_defaults=True):
    name: str
    driver: str | None = None
    gpudirect: str | None = None
    cards: tuple[Cards, ...] = ()
    resources: tuple[str, ...] = ()  # those with a healthy device on offer to the kubelet
    held: bool = False
    installs: bool = False  # a reload runs an install command
    token: str | None = None  # identifies the last reload request on the Node that the agent picked up
    proven: bool = False  # a test has moved data by the `gpudirect` route for every accelerator


class Trouble(Section, frozen=True):
    """An error or a warning of `accelnode doctor`, without its remedy."""

    health: NodeHealth  # the node health that this finding implies
    severity: str
    code: str
    subject: str
    message: str


class Summary(Section, frozen=True, omit_defaults=True):
    format_version: int
    agent: str | None = None
    kernel: str | None = None
    namespace: Namespace | None = None  # of the agent's pod
    lease_namespace: Namespace | None = None  # None: the agent ignores reload requests on its Node
    vendors: tuple[Vendor, ...] = ()
    findings: tuple[Trouble, ...] = ()  # the worst first
    truncated: bool = False

    def vendor(self, name: str) -> Vendor | None:
        return next((each for each in self.vendors if each.name == name), None)


class _Header(Section, frozen=True):
    format_version: int


def rank(health: NodeHealth) -> int:
    return get_args(NodeHealth).index(health)


def worst(healths: Iterable[NodeHealth]) -> NodeHealth:
    return min(healths, key=rank, default="ok")


def encode(summary: Summary) -> str:
    """JSON of at most `MAX_BYTES`. To fit, drops the mildest findings, then kinds of cards, then vendors."""
    while len(data := msgspec.json.encode(summary)) > MAX_BYTES:
        summary = replace(_shorter(summary), truncated=True)
    return data.decode()


def _shorter(summary: Summary) -> Summary:
    if len(summary.findings) > 1:
        return replace(summary, findings=summary.findings[:-1])
    longest = max(summary.vendors, key=lambda vendor: len(vendor.cards))
    if not longest.cards:
        return replace(summary, vendors=summary.vendors[:-1])
    vendors = (replace(each, cards=each.cards[:-1]) if each is longest else each for each in summary.vendors)
    return replace(summary, vendors=tuple(vendors))


def decode(text: str) -> Summary:
    """Raises ValueError, whose text completes "the summary ..."."""
    if len(text) > MAX_BYTES:
        raise ValueError(f"is larger than the limit of {MAX_BYTES} bytes")
    try:
        version = msgspec.json.decode(text, type=_Header).format_version
        if version == FORMAT_VERSION:
            return msgspec.json.decode(text, type=Summary)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(f"is garbled ({error})") from None
    raise ValueError(f"has format {version}, which this version of the plugin cannot read")
