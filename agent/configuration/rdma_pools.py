"""Pools of RDMA NICs, in our configuration or in k8s-rdma-shared-dev-plugin's."""

from __future__ import annotations

import logging
import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from probes.devices import AddressText
from probes.document import Document, Section, closest, shaped
from probes.facts import Device
from probes.pci import PciAddress
from probes.rdma import RdmaName
from probes.shapes import HexId, ResourceName, is_resource_name
from probes.text_files import MAX_BYTES, read_bounded

log = logging.getLogger(__name__)

MAX_IGNORED_KEYS = 1000
_KEYS_NAMED = 5
# A surrogate pair, a lone surrogate, or an escaped backslash, which starts neither.
_SURROGATES = re.compile(
    r"\\u((?i:d[89ab][0-9a-f]{2}))\\u((?i:d[c-f][0-9a-f]{2}))|\\u(?i:d[89a-f][0-9a-f]{2})|\\\\"
)

PoolSize = Annotated[int, Meta(ge=0, le=10_000)]


class Selectors(Section, frozen=True, omit_defaults=True):
    """A NIC must match every key that is given, by any of its values."""

    vendors: tuple[HexId, ...] = ()
    device_ids: tuple[HexId, ...] = ()
    drivers: tuple[str, ...] = ()
    if_names: tuple[str, ...] = ()
    link_types: tuple[Literal["ether", "infiniband"], ...] = ()
    pci_addresses: tuple[AddressText, ...] = ()
    pf_names: tuple[str, ...] = ()
    rdma_devices: tuple[RdmaName, ...] = ()

    def select(self, nic: Device, parent: Device | None = None) -> bool:
        """Whether `nic` matches. A VF's link type comes from `parent`, as a pod takes the VF's interface."""
        function = nic.function
        tests = (
            (self.vendors, [function.vendor_id]),
            (self.device_ids, [function.device_id]),
            (_names(self.drivers), [function.driver]),
            (_names(self.if_names), nic.interfaces),
            (self.link_types, (parent or nic).link_types),
            (
                [PciAddress.parse(text) for text in self.pci_addresses],
                [nic.address, function.physical_function],
            ),
            (_names(self.pf_names), parent.interfaces if parent else ()),
            (self.rdma_devices, nic.rdma_devices),
        )
        return all(not wanted or any(each in wanted for each in actual) for wanted, actual in tests)

    def select_by_name(self, rdma_device: str) -> bool:
        """Whether an RDMA device without a profile matches. Only its name is known, so other keys fail."""
        return rdma_device in self.rdma_devices and self == Selectors(rdma_devices=self.rdma_devices)

    def single_out(self, function: Device) -> bool:
        """Whether a key tells this virtual function from its parent. Only then may it join a shared pool."""
        listed = function.address in map(PciAddress.parse, self.pci_addresses)
        return listed or bool(self.if_names or self.device_ids or self.pf_names or self.rdma_devices)


def _names(values: tuple[str, ...]) -> list[str]:
    """Splits a value such as `ib0, ib1` into names, and keeps it whole too: a name may contain a comma."""
    return [name for value in values for name in (value, *re.findall(r"[^,;\s]+", value))]


class SharedPool(Section, frozen=True):
    resource_name: ResourceName
    replicas: PoolSize = 63
    selectors: Selectors = Selectors()


class SriovPool(Section, frozen=True):
    resource_name: ResourceName
    selectors: Selectors = Selectors()

    def __post_init__(self) -> None:
        if self.selectors.if_names:
            raise ValueError("select virtual functions by pfNames: a pod takes their own interface away")


class RdmaConfig(Section, frozen=True):
    pools: tuple[SharedPool, ...] = ()
    shared_config: str | None = None
    sriov: tuple[SriovPool, ...] = ()
    ipoib: bool = False

    @property
    def device_names(self) -> list[str]:
        return sorted({name for pool in self.pools for name in pool.selectors.rdma_devices})


class _Entry(Section, frozen=True):
    resource_name: Annotated[str, shaped(r"(?a)\w{1,63}", "a name of letters, digits and underscores")]
    rdma_hca_max: PoolSize
    resource_prefix: str = ""
    selectors: Selectors = Selectors()
    devices: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if bool(self.devices) == (self.selectors != Selectors()):
            raise ValueError("give either 'selectors' or 'devices'")
        if not is_resource_name(self.resource):
            raise ValueError(f"{self.resource!r} is not an extended resource name")

    @property
    def resource(self) -> str:
        return f"{self.resource_prefix or 'rdma'}/{self.resource_name}"


class _SharedConfig(Section, frozen=True):
    config_list: tuple[_Entry, ...]
    periodic_update_interval: int = 0  # unused: the kernel says when a NIC changes


def read_shared_config(path: Path) -> tuple[SharedPool, ...]:
    return parse_shared_config(str(path), read_bounded(path, MAX_BYTES))


def _yaml_escape(found: re.Match[str]) -> str:
    if found[1]:
        return f"\\U{ord(bytes.fromhex(found[1] + found[2]).decode('utf-16-be')):08x}"
    return found[0] if found[0] == "\\\\" else "\\ufffd"


class _SharedDocument(Document):
    """JSON is a subset of YAML, and YAML's parser gives each error a line."""

    _SYNTAX = "JSON"
    _SPACES = "\xa0\t"

    def __init__(self, source: str, data: bytes) -> None:
        super().__init__(source, data)
        self.ignored: list[str] = []

    def _as_yaml(self, text: str) -> str:
        """Rewrites JSON's surrogate pairs, which libyaml refuses, as YAML escapes. Lone ones give U+FFFD."""
        return _SURROGATES.sub(_yaml_escape, text)

    def _slip(self, lines: list[str], row: int) -> tuple[int, str] | None:
        rows = (number for number, line in enumerate(lines[: row + 1]) if line.lstrip().startswith("//"))
        return next(((number, "a // comment") for number in rows), None)

    def _unknown_key(self, place: str, word: str, known: Collection[str], given: Collection[str]) -> None:
        """Ignores an unknown key, as the plugin does, unless it looks like a typo of a key its pool lacks."""
        in_pool = place.startswith("configList[")
        absent = [key for key in known if key.lower() not in given]
        if "selectors" in given:  # they take the place of `devices`
            absent = [key for key in absent if key != "devices"]
        if in_pool and (meant := closest(word, absent, cutoff=0.8)):
            raise self.error(place, f"unknown key; did you mean {meant!r}?")
        self.ignored.append(place)
        if len(self.ignored) > MAX_IGNORED_KEYS:
            raise self.error("", f"more than the limit of {MAX_IGNORED_KEYS} unknown keys")


def parse_shared_config(source: str, data: bytes) -> tuple[SharedPool, ...]:
    document = _SharedDocument(source, data)
    entries = document.decode(_SharedConfig).config_list
    if not entries:
        raise document.error("configList", "lists no pool")
    first: dict[str, int] = {}
    for index, entry in enumerate(entries):
        if first.setdefault(entry.resource, index) != index:
            raise document.error(f"configList[{index}].resourceName", f"{entry.resource} is given twice")
    for place in document.ignored[:_KEYS_NAMED]:
        log.warning("%s", document.error(place, "unknown key, ignored"))
    if more := document.ignored[_KEYS_NAMED:]:
        log.warning("%s: %d more unknown keys are ignored", source, len(more))
    return tuple(
        SharedPool(e.resource, e.rdma_hca_max, Selectors(if_names=e.devices) if e.devices else e.selectors)
        for e in entries
    )
