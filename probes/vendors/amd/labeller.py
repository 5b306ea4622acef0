"""A card's values as AMD's node labeller spells them. Sizes are those of one partition."""

from __future__ import annotations

from functools import cache
from pathlib import Path

from probes.document import Document
from probes.profile import Profile
from probes.root import HostRoot
from probes.vendors import PROFILE
from probes.vendors.amd.kfd import KfdNode

# The labeller opens the card to ask for its family. The gfx target gives the same answer.
_FAMILIES = {
    "VI": (80003,),
    "AI": (90000, 90006, 90008, 90010, 90400, 90401, 90402, 90500),
    "NV": (100100, 100101, 100102, 100300, 100301, 100302, 100304),
    "GC_11_0_0": (110000, 110001, 110002),
    "GC_11_5_0": (110500, 110501, 110502),
    "GC_12_0_0": (120000, 120001),
}
_SPELLING = str.maketrans(" ", "_", "()")


@cache
def _marketing_names() -> dict[str, str]:
    return Document.read(Path(__file__).with_name(PROFILE)).decode(Profile).models


def label_values(function: HostRoot, node: KfdNode, memory_bytes: int | None) -> dict[str, str | None]:
    product, device = function.texts(["product_name", "device"])
    product = product or _marketing_names().get((device or "").removeprefix("0x"))
    return {
        "productName": product and product.translate(_SPELLING),
        "chipFamily": next((name for name, targets in _FAMILIES.items() if node.target in targets), None),
        "vram": f"{((memory_bytes >> 20) + 512) // 1024}G" if memory_bytes else None,
        "simdCount": str(node.simds),
        "cuCount": str(node.simds // node.simds_per_cu) if node.simds_per_cu else None,
        "computePartitioning": str(function.exists("available_compute_partition")).lower(),
        "memoryPartitioning": str(function.exists("available_memory_partition")).lower(),
    }
