"""Whether a layout fits a GPU, and where each instance goes. Does no I/O."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from probes.layouts import InstanceProfile, Layout, LayoutError, Survey
from probes.vendors.nvidia.mig_names import profile_name

# NVML's constant -> compute slices, the most instances, memory slices, and the starts.
_Geometry = dict[int, tuple[int, int, int, tuple[int, ...]]]
_SEVEN_SLICES: _Geometry = {
    0: (1, 7, 1, (0, 1, 2, 3, 4, 5, 6)),
    7: (1, 1, 1, (0, 1, 2, 3, 4, 5, 6)),
    9: (1, 4, 2, (0, 2, 4, 6)),
    1: (2, 3, 2, (0, 2, 4)),
    2: (3, 2, 4, (0, 4)),
    3: (4, 1, 4, (0,)),
    4: (7, 1, 8, (0,)),
}
_FOUR_SLICES: _Geometry = {
    0: (1, 4, 1, (0, 1, 2, 3)),
    7: (1, 1, 1, (0, 1, 2, 3)),
    1: (2, 2, 2, (0, 2)),
    8: (2, 1, 2, (0, 2)),
    3: (4, 1, 4, (0,)),
}


class Instance(NamedTuple):
    """A GPU instance. Each of its compute instances is a MIG device."""

    profile: InstanceProfile
    computes: tuple[int, ...]  # the slices of each
    start: int = 0


def known_profiles(total_bytes: int, *, is_a30: bool) -> dict[int, InstanceProfile]:
    """Built-in profiles, since up to driver 535 NVML lists none while MIG is off.

    Those drivers support only the two geometries above.
    """
    geometry = _FOUR_SLICES if is_a30 else _SEVEN_SLICES
    whole = max(size for _, _, size, _ in geometry.values())
    return {
        number: InstanceProfile(
            profile_name(number, each[0], total_bytes * each[2] / whole, total_bytes), *each
        )
        for number, each in geometry.items()
    }


def arrange(layout: Layout, card: Survey) -> list[Instance]:
    """Places the layout's instances, deterministically so that UUIDs stay the same. Raises LayoutError."""
    if layout.enabled and card.layout is None:
        raise LayoutError("it has no MIG")
    instances = _packed(layout, {profile.name: profile for profile in card.profiles})
    for profile, count in Counter(each.profile for each in instances).items():
        if count > profile.most:
            raise LayoutError(f"it has room for {profile.most} x {profile.name}, not {count}")
    needed = sum(each.profile.slices for each in instances)
    if needed > (slices := max((each.slices for each in card.profiles), default=0)):
        raise LayoutError(f"{layout} takes {needed} compute slices, and it has {slices}")
    placed = _placed(sorted(instances, key=lambda each: (-each.profile.size, -each.profile.slices)), set())
    if placed is None:
        raise LayoutError(f"its memory has no place for all of {layout}")
    return placed


def _packed(layout: Layout, profiles: dict[str, InstanceProfile]) -> list[Instance]:
    """Packs devices such as 1c.3g.40gb into GPU instances: largest first, each into the first with room."""
    instances: list[Instance] = []
    for name, count in sorted(layout.devices.items(), key=lambda pair: (-int(pair[0][0]), pair[0])):
        profile, slices = profiles.get(re.sub(r"^.c\.", "", name)), int(name[0])
        if profile is None or (slices != profile.slices and slices > (profile.slices + 1) // 2):
            raise LayoutError(f"it has no profile {name}, only {', '.join(sorted(profiles))}")
        for _ in range(count):
            for index, each in enumerate(instances):
                if each.profile == profile and sum(each.computes) + slices <= profile.slices:
                    instances[index] = Instance(profile, (*each.computes, slices))
                    break
            else:
                instances.append(Instance(profile, (slices,)))
    return instances


def _placed(instances: Sequence[Instance], taken: set[int]) -> list[Instance] | None:
    if not instances:
        return []
    first, *rest = instances
    for start in sorted(first.profile.starts):
        own = set(range(start, start + first.profile.size))
        if taken.isdisjoint(own) and (others := _placed(rest, taken | own)) is not None:
            return [first._replace(start=start), *others]
    return None
