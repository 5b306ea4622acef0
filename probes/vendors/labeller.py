"""The interface for those labels of a vendor's labeller that a profile's templates cannot produce."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, Protocol

from msgspec import Struct

from probes.profile import Profile
from probes.vendors import module_of

MAX_LENGTH = 63  # of a label's value, and of its key after the slash


class LabelledCard(Struct, frozen=True):
    product: str | None  # as a label spells it
    traits: Mapping[str, str]
    shapes: tuple[str, ...] | None  # of each partition; None for a card that is whole


class LabelledHost(Struct, frozen=True):
    cards: Sequence[LabelledCard]
    settled: bool  # the kernel and the library list the same partitions
    strategy: Literal["none", "single", "mixed"]
    replicas: Callable[[str | None], int]  # given a partition shape, or None for the usual resource
    rename_shared: bool


class Labeller(Protocol):
    """The module `label_rules.py` in a shipped vendor's folder."""

    FAMILY: str
    TRAITS: tuple[str, ...]  # the card traits that the agent must remember for these labels

    def labels(self, host: LabelledHost) -> Mapping[str, str | None]:
        """Labels that replace the profile's of the same keys. A value of None leaves that label out."""

    def gives(self, key: str) -> bool:
        """Whether this module adds the label `key`, beyond those in the profile."""

    def names_partitions(self, key: str, value: str = "") -> bool:
        """Whether only a host with partitions has this label."""

    def as_whole_cards(self, labels: Mapping[str, str], own: Mapping[str, str]) -> Mapping[str, str]:
        """A Node's labels with the cards' values in place of their partitions'.

        `own` has the agent's labels of this vendor, such as `model`.
        """


def labeller_of(profile: Profile) -> Labeller | None:
    labeller: Labeller | None = None if profile.standalone else module_of(profile.name, "label_rules")
    return labeller if labeller and labeller.FAMILY in profile.labels else None
