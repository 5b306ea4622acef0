"""Which containers use which of a card's instances."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import asdict

from agent.state import DeviceState, Owner
from probes.readings import Instance


class _Partitioned(DeviceState, frozen=True):
    partitions_held: Mapping[Owner, frozenset[str]] = {}  # an owner that is not here has the whole card


def with_partitions_held(card: DeviceState, held: Mapping[Owner, frozenset[str]]) -> DeviceState:
    return _Partitioned(**asdict(card), partitions_held=held) if held else card


def owners_of(card: DeviceState, instance: Instance) -> tuple[Owner, ...]:
    held = card.partitions_held if isinstance(card, _Partitioned) else {}
    return tuple(each for each in card.owners if each not in held or not held[each].isdisjoint(instance.ids))
