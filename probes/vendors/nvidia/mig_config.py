"""Layouts by name: mig-parted's file, the names that it makes from the hardware, and MIG Manager's labels."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from probes.document import Document, closest, shaped
from probes.layouts import Layout, LayoutError, Survey, SurveyedCard

LABEL = "nvidia.com/mig.config"
STATE_LABEL = "nvidia.com/mig.config.state"

MANAGER = "NVIDIA's MIG Manager"
MANAGER_LABEL = "nvidia.com/gpu.deploy.mig-manager"  # the GPU Operator runs it where this is true
MANAGER_PROGRAM = "nvidia-mig-manager"  # its process in a pod, and its unit on a host
# Services that keep a GPU from changing its MIG mode. The persistence daemon and Fabric Manager do not.
SERVICES = (
    "nvsm",
    "nvsm-mqtt",
    "nvsm-core",
    "nvsm-api-gateway",
    "nvsm-notifier",
    "nvidia-dcgm",
    "dcgm-exporter",
)

# By the card's slices, how many instances of each size all-balanced has.
_BALANCED = {7: {1: 2, 2: 1, 3: 1}, 4: {1: 2, 2: 1}}
_MODALIAS = re.compile(r"pci:v0000(\w{4})d0000(\w{4})sv0000(\w{4})sd0000(\w{4})")

_Filter = Annotated[
    str,
    shaped(r"(0x[0-9a-f]{8}(:0x[0-9a-f]{8})?)?", "a device and vendor id, such as 0x233010DE", lower=True),
]
_Index = Annotated[str, shaped(r"all|[0-9]{1,3}", "`all` or a GPU's index", lower=True)]
_Profile = Annotated[
    str,
    shaped(
        r"([1-9]c\.)?[1-9]g\.[1-9][0-9]{0,3}gb([-+][a-z][a-z0-9.,]{0,20})?",
        "a MIG profile, such as 1g.10gb",
        lower=True,
    ),
]


class Entry(Struct, frozen=True, rename="kebab"):
    devices: tuple[_Index, ...]
    mig_enabled: bool
    device_filter: tuple[_Filter, ...] = ()
    mig_devices: dict[_Profile, Annotated[int, Meta(ge=0, le=64)]] | None = None

    def __post_init__(self) -> None:
        if self.mig_enabled and self.mig_devices is None:
            raise ValueError("with mig-enabled, the key 'mig-devices' is required; {} makes no instance")
        if self.mig_devices and not self.mig_enabled:
            raise ValueError("it has mig-devices, and mig-enabled is false")
        if self.mig_devices and not any(self.mig_devices.values()):
            raise ValueError("every count in mig-devices is 0; {} makes no instance")

    @property
    def layout(self) -> Layout:
        devices: dict[str, int] = {}
        for written, count in (self.mig_devices or {}).items():
            name = re.sub(r"^(.)c\.(?=\1g)", "", written)  # 3c.3g.40gb is all of a 3g.40gb
            devices[name] = devices.get(name, 0) + count
        return Layout(self.mig_enabled, {name: count for name, count in devices.items() if count})

    def selects(self, card: SurveyedCard) -> bool:
        ids = _MODALIAS.match(card.modalias)
        chip, board = (f"0x{ids[2]}{ids[1]}".lower(), f"0x{ids[4]}{ids[3]}".lower()) if ids else ("", "")
        filters = set(filter(None, self.device_filter))
        if filters and filters.isdisjoint((chip, f"{chip}:{board}")):
            return False
        if "all" in self.devices:
            return card.survey.layout is not None or not self.mig_enabled
        return card.index in map(int, self.devices)


class _File(Struct, frozen=True, rename="kebab"):
    version: Literal["v1"]
    mig_configs: dict[str, tuple[Entry, ...]] = {}


def read(document: Document) -> dict[str, tuple[Entry, ...]]:
    """Parses a mig-parted file into its layouts, by name. Raises DocumentError."""
    layouts = document.decode(_File).mig_configs
    for name in (name for name, entries in layouts.items() if not entries):
        raise document.error(f"mig-configs.{name}", "it has no entry")
    return layouts


def names(file: dict[str, tuple[Entry, ...]], cards: Sequence[SurveyedCard]) -> list[str]:
    return sorted({*file, *(name for card in cards for name in _built_in(card.survey))})


def resolve(
    name: str, file: dict[str, tuple[Entry, ...]], cards: Sequence[SurveyedCard]
) -> dict[str, Layout]:
    """Each selected card's layout, by address. Of two entries the later wins. Raises LayoutError."""
    if name in file:
        wanted = {card.address: e.layout for e in file[name] for card in cards if e.selects(card)}
        if not wanted:
            raise LayoutError(f"it selects none of {_listed(cards)}")
        return wanted
    wanted = {card.address: own[name] for card in cards if name in (own := _built_in(card.survey))}
    if not wanted:
        known = names(file, cards)
        advice = f"did you mean {near}?" if (near := closest(name, known, 0.8)) else ""
        advice = advice or f"choose from {', '.join(known)}"
        raise LayoutError(f"there is no such layout for {_listed(cards)}; {advice}")
    return wanted


def _listed(cards: Sequence[SurveyedCard]) -> str:
    return ", ".join(card.address + " (no MIG)" * (card.survey.layout is None) for card in cards)


def _built_in(card: Survey) -> dict[str, Layout]:
    layouts = {"all-disabled": Layout()}
    if card.layout is None:
        return layouts
    layouts["all-enabled"] = Layout(True)
    for each in card.profiles:
        layouts[f"all-{each.name.replace('+', '.')}"] = Layout(True, {each.name: each.most})
    # Of two profiles with the same slices, the one with less memory.
    plain = {p.slices: p.name for p in sorted(card.profiles, key=lambda p: p.most) if p.name.endswith("gb")}
    counts = _BALANCED.get(max(plain, default=0), {})
    if counts and counts.keys() <= plain.keys():
        layouts["all-balanced"] = Layout(True, {plain[slices]: count for slices, count in counts.items()})
    return layouts
