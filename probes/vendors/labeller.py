"""For the labels of a vendor's own labeller that no template in a profile can give."""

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
    replicas: Callable[[str | None], int]  # of a shape's own resource, or with None of the usual one
    rename_shared: bool


class Labeller(Protocol):
    """The module `label_rules.py` in a shipped vendor's folder."""

    FAMILY: str
    TRAITS: tuple[str, ...]  # that it needs remembered

    def labels(self, host: LabelledHost) -> Mapping[str, str | None]:
        """They replace the profile's labels of the same keys, and None leaves one out."""

    def gives(self, key: str) -> bool:
        """Whether it gives this key, which the profile does not have."""

    def names_partitions(self, key: str, value: str = "") -> bool:
        """Whether only a host with partitions has this label."""

    def as_whole_cards(self, labels: Mapping[str, str], own: Mapping[str, str]) -> Mapping[str, str]:
        """A Node's labels with the cards' values in place of their partitions'.

        `own` has the agent's labels of this vendor, such as `model`.
        """


def labeller_of(profile: Profile) -> Labeller | None:
    labeller: Labeller | None = None if profile.standalone else module_of(profile.name, "label_rules")
    return labeller if labeller and labeller.FAMILY in profile.labels else None
