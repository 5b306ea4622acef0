"""The names and labels of AMD's device metrics exporter, without a prefix. A card is one series."""

from __future__ import annotations

from probes.readings import MIB
from probes.vendors.exporter import PERCENT, Exported, Exporter, fields

_NAMES = fields(
    "gpu_",
    "amd",
    edge_temperature="edge_temperature",
    junction_temperature="junction_temperature",
    memory_temperature="memory_temperature",
    power_usage="power",
    package_power="power",
    gfx_activity=("utilization", PERCENT),
    umc_activity=("memory_utilization", PERCENT),
    total_vram=("memory_total", MIB),
    used_vram=("memory_used", MIB),
    free_vram=("memory_left", MIB),
    health="healthy",
    ecc_correct_total="ecc_corrected",
    ecc_uncorrect_total="ecc_uncorrected",
    ecc_deferred_total="ecc_deferred",
) | fields("pcie_", "amd", replay_count="pcie_replays")


def _labels(card: Exported) -> dict[str, str | None]:
    traits = card.traits
    compute, memory = (traits.get(name, "").lower() for name in ("computePartition", "memoryPartition"))
    return {
        "gpu_id": str(card.position),
        "card_model": traits.get("partNumber") or traits.get("product"),
        "serial_number": traits.get("serial"),
        "gpu_partition_id": "0" if compute else "NA",  # a card is exported as its first partition
        "gpu_compute_partition_type": compute or "none",
        "gpu_memory_partition_type": memory or "none",
        "hostname": card.node,
        **dict(zip(("namespace", "pod", "container"), card.owner, strict=True)),
    }


EXPORTER = Exporter(labels=_labels, names=_NAMES)
