"""Two profiles that want the same cards or the same resource."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from msgspec.structs import asdict

from probes.profile import Match, Profile, Role
from probes.vendors import packages, shipped


def resource_names(profile: Profile) -> dict[str, str]:
    """The resource names that the profile offers by default, each with the profile key that sets it."""
    if (resource := profile.resource) is None:
        return {}
    by_device = {name: f"resource.nameByDevice.{ids}" for ids, name in resource.name_by_device.items()}
    return by_device | {resource.name: "resource.name"}


def is_pooled(profile: Profile) -> bool:
    """Whether this is a NIC vendor with a pooled resource. Such vendors may share a resource name."""
    return profile.provides_rdma and profile.resource is not None and profile.resource.pooled


def shared_resource(profile: Profile, other: Profile) -> tuple[str, str] | None:
    """If both profiles have the same resource name: the key in `profile`, and an error text."""
    theirs = {} if is_pooled(profile) and is_pooled(other) else resource_names(other)
    for name, key in resource_names(profile).items():
        if name in theirs:
            return key, f"{name} is already the resource of {other.name}"
    return None


def shared_cards(profile: Profile, other: Profile) -> tuple[str, str] | None:
    """If both profiles match the same cards: the key in `profile`, and an error text."""
    if profile.pci.vendor != other.pci.vendor:
        return None
    taking = [match for match in other.pci.match if not match.opt_in]
    for (index, ours), theirs in product(enumerate(profile.pci.match), taking):
        pairs = (sorted(pair, key=len) for pair in product(ours.classes, theirs.classes))
        classes = [narrow for wide, narrow in pairs if narrow.startswith(wide)]
        if classes and (ids := next(_common_ids(ours, theirs), None)):
            return f"pci.match[{index}]", (
                f"it takes cards of {other.name}, such as {profile.pci.vendor}:{ids} of class {classes[0]}. "
                f"Narrow it, or say `replaces: [{other.name}]`"
            )
    return None


def _common_ids(one: Match, other: Match) -> Iterator[str]:
    exceptions = [*one.except_devices, *other.except_devices]
    for first, second in product(one.devices, other.devices):
        if _intersect(first, second):
            both = "".join(b if a == "?" else a for a, b in zip(first, second, strict=True))
            yield from _ids_outside(both, exceptions)


def _intersect(first: str, second: str) -> bool:
    return all(a == b or "?" in (a, b) for a, b in zip(first, second, strict=True))


def _ids_outside(pattern: str, exceptions: list[str]) -> Iterator[str]:
    """Examples of the ids that match `pattern` and none of `exceptions`."""
    exceptions = [each for each in exceptions if _intersect(pattern, each)]
    if not exceptions:
        yield pattern.replace("?", "0")
    elif not any(all(b in (a, "?") for a, b in zip(pattern, each, strict=True)) for each in exceptions):
        for digit in "0123456789abcdef":
            yield from _ids_outside(pattern.replace("?", digit, 1), exceptions)


class _Yielding(Profile, frozen=True):
    others: tuple[Profile, ...] = ()

    def role_of(self, *card: Any, **options: Any) -> Role | None:
        taken = any(other.role_of(*card, included=True) for other in self.others)
        return None if taken else Profile.role_of(self, *card, **options)


def leaving_cards_to(profile: Profile, others: list[Profile]) -> Profile:
    """A variant of `profile` that matches no card that one of `others` matches."""
    return _Yielding(**asdict(profile), others=tuple(others)) if others else profile


def is_left_out(vendor: str, profiles: Sequence[Profile]) -> bool:
    """Whether a known vendor was replaced or has a broken package. A configuration may still name it."""
    known = {*shipped(), *packages().names, *(name for each in profiles for name in each.replaces)}
    return vendor in known and all(each.name != vendor for each in profiles)
