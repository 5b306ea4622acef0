"""The layout of a GPU in the stand-in NVML. libraries/nvml_mig.h has the file's format."""

from collections import Counter
from pathlib import Path

# NVML's constant for each profile, and the eighths of the memory that it takes.
PROFILES = {
    "7g.80gb": (4, 8),
    "4g.40gb": (3, 4),
    "3g.40gb": (2, 4),
    "2g.20gb": (1, 2),
    "1g.20gb": (9, 2),
    "1g.10gb+me": (7, 1),
    "1g.10gb": (0, 1),
}


def layout_file(trouble, address):
    domain, bus = (int(part, 16) for part in address.split(":")[:2])
    return Path(f"{trouble}.mig-{domain << 8 | bus:x}")


def set_layout(trouble, address, *shapes):
    """Turns MIG on in the stand-in NVML, with `shapes` side by side. /proc and /dev do not change."""
    lines, start = ["mode 1 1"], 0
    for shape in shapes:
        profile, size = PROFILES[shape]
        number, compute = (8 + start) // size - 1, {7: 0, 9: 7}.get(profile, profile)
        lines += [f"gi {number} {profile} {start}", f"ci {number} 0 {compute}"]
        start += size
    layout_file(trouble, address).write_text("\n".join(lines) + "\n")


def layout_of(trouble, address):
    """The card's count of GPU instances by profile, or None with MIG off."""
    file = layout_file(trouble, address)
    lines = [line.split() for line in file.read_text().splitlines()] if file.exists() else [["mode", "0"]]
    names = {str(number): name for name, (number, _) in PROFILES.items()}
    return dict(Counter(names[line[2]] for line in lines if line[0] == "gi")) if lines[0][1] == "1" else None
