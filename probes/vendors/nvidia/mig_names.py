"""The names of MIG profiles, as NVIDIA's device plugin and mig-parted make them."""

from __future__ import annotations

import math

# By the number of a GPU instance's profile in nvml.h. The others have no ending.
ENDINGS = {
    **dict.fromkeys((7, 8), "+me"),
    **dict.fromkeys((10, 11, 12, 17), "+gfx"),
    **dict.fromkeys((13, 14), "-me"),
    **dict.fromkeys((15, 16), "+me.all"),
}


def profile_name(number: int | None, slices: int, own_bytes: float, card_bytes: int) -> str:
    """Such as 1g.5gb+me. The size is the card's GiB times the eighths that the instance takes."""
    eighths = math.ceil(8 * own_bytes / card_bytes)
    gigabytes = (eighths * math.ceil(card_bytes / (1 << 30)) + 4) // 8  # a half is rounded up
    return f"{slices}g.{gigabytes}gb{ENDINGS.get(number or 0, '')}"


def device_name(profile: str, compute_slices: int) -> str:
    """Such as 1c.3g.20gb, for a MIG device that has only a part of its GPU instance."""
    return profile if profile.startswith(f"{compute_slices}g.") else f"{compute_slices}c.{profile}"
