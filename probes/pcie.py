"""What lies between a card and its CPU: bridges, their links, their ACS settings, and the IOMMU."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from probes.pci import PciAddress, PciFunction
from probes.root import HostRoot, parse_integer, text_of

CONFIG_BYTES = 4096
_LINK = ("current_link_speed", "current_link_width", "max_link_speed", "max_link_width")
_ACS = 0x000D
_ACS_REDIRECT = 0b1100  # of requests and of completions
_ACS_REQUEST_REDIRECT = 0b100
_ACS_DIRECT_TRANSLATED = 0b100_0000
_ATS = 0x000F
_ATS_ENABLED = 0x8000
_NETWORK_CLASS = "02"

Iommu = Literal["off", "passthrough", "translating"]


class Rate(Struct, frozen=True):
    speed: float  # GT/s
    width: int

    def __str__(self) -> str:
        return f"{self.speed:g} GT/s x{self.width}"


class Port(Struct, frozen=True):
    """A bridge or a card. None is unknown."""

    address: str
    current: Rate | None
    best: Rate | None
    redirects: bool | None = None  # ACS sends peer-to-peer traffic up to the root complex
    acs: int | None = None  # its control register, if it has one
    ats: bool | None = None  # of a NIC that has the capability: it asks the IOMMU for translations
    iommu_group: str | None = None  # of a card

    @property
    def redirects_requests(self) -> bool:
        return bool((self.acs or 0) & _ACS_REQUEST_REDIRECT)

    @property
    def passes_translated(self) -> bool:
        """Whether ATS-translated requests go straight to the peer, even if others are redirected."""
        return bool((self.acs or 0) & _ACS_DIRECT_TRANSLATED)


class Route(Struct, frozen=True):
    """From the root complex to a card. Bridges alternate: root port, upstream, downstream, upstream..."""

    root: str
    bridges: tuple[Port, ...]
    card: Port
    iommu: Iommu | None

    def links(self) -> Iterator[tuple[Port, Port]]:
        """The two ends of each physical link. Inside a switch there is none."""
        ports = (*self.bridges, self.card)
        return zip(ports[::2], ports[1::2], strict=False)


def read_routes(host: HostRoot, functions: list[PciFunction]) -> dict[PciAddress, Route]:
    paths = {each: bridge_paths(each.path) for each in functions}
    bridges = {path: read_bridge(host, path) for path in set().union(*paths.values())}
    return {
        each.address: route_of(each, paths[each], bridges, read_endpoint(host, each)) for each in functions
    }


def read_bridge(host: HostRoot, path: str) -> Port:
    config, *link = host.inside(path).read_all(("config", *_LINK), CONFIG_BYTES)
    return replace(_port(path, list(map(text_of, link)), redirects(config)), acs=_control(config, _ACS))


def read_endpoint(host: HostRoot, function: PciFunction) -> tuple[Port, Iommu | None]:
    entry = host.inside(function.path)
    is_nic = function.class_code.startswith(_NETWORK_CLASS)
    ats = _control(entry.read("config", CONFIG_BYTES), _ATS) if is_nic else None
    port = replace(
        _port(function.path, entry.texts(_LINK), None),
        ats=None if ats is None else bool(ats & _ATS_ENABLED),
        iommu_group=entry.link_name("iommu_group"),
    )
    return port, _iommu(entry)


def route_of(
    function: PciFunction,
    paths: Sequence[str],
    bridges: Mapping[str, Port],
    endpoint: tuple[Port, Iommu | None] | None,
) -> Route:
    """Assembles a route. A bridge or card that has not answered becomes a port with unknown values."""
    ports = tuple(bridges.get(path) or Port(os.path.basename(path), None, None) for path in paths)
    card, iommu = endpoint or (Port(os.path.basename(function.path), None, None), None)
    return Route(root_complex(function.path, function.address), ports, card, iommu)


@lru_cache(maxsize=1024)
def bridge_paths(path: str) -> tuple[str, ...]:
    parts = path.split("/")
    return tuple("/".join(parts[: n + 1]) for n, part in enumerate(parts[:-1]) if PciAddress.parse(part))


def root_complex(path: str, address: PciAddress) -> str:
    found = re.search(r"/(pci[0-9a-f]+:[0-9a-f]{2})/", path)
    return found[1] if found else f"pci{address.domain:04x}:{address.bus:02x}"


def _port(path: str, link: Sequence[str | None], redirecting: bool | None) -> Port:
    return Port(os.path.basename(path), _rate(*link[:2]), _rate(*link[2:]), redirecting)


def _rate(speed_text: str | None, width_text: str | None) -> Rate | None:
    speed = re.match(r"[0-9]{1,3}(\.[0-9])?(?= GT/s)", speed_text or "")
    width = parse_integer(width_text)
    # A port with no link says 0, and one that does not answer 63 or 255.
    return Rate(float(speed[0]), width) if speed and width and 0 < width <= 32 else None


def extended_capabilities(config: bytes) -> Iterator[tuple[int, int]]:
    """Yields the id and offset of each PCIe extended capability."""
    offset, seen = 0x100, set()
    while 0x100 <= offset <= len(config) - 8 and offset not in seen:
        seen.add(offset)
        header = int.from_bytes(config[offset : offset + 4], "little")
        yield header & 0xFFFF, offset
        offset = header >> 20 & 0xFFC


def _control(config: bytes | None, wanted: int) -> int | None:
    """The control register of ACS or ATS."""
    # Without root the kernel gives the first 64 bytes. A function that has fallen off reads all ones.
    if config is None or config[:2] == b"\xff\xff":
        return None
    offset = next((at for capability, at in extended_capabilities(config) if capability == wanted), None)
    return None if offset is None else int.from_bytes(config[offset + 6 : offset + 8], "little")


def redirects(config: bytes | None) -> bool | None:
    if (control := _control(config, _ACS)) is not None:
        return bool(control & _ACS_REDIRECT)
    return False if config and len(config) == CONFIG_BYTES and config[:2] != b"\xff\xff" else None


def _iommu(entry: HostRoot) -> Iommu | None:
    if entry.link("iommu_group") is None:
        return "off" if entry.names("/sys/kernel/iommu_groups") == [] else None
    kind = entry.text("iommu_group/type")
    if kind is None:  # before Linux 5.3
        asked = {"iommu=pt", "iommu.passthrough=1"} & set((entry.text("/proc/cmdline") or "").split())
        return "passthrough" if asked else None
    return "passthrough" if kind == "identity" else "translating"
