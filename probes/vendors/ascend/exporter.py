"""The names and labels of npu-exporter."""

from __future__ import annotations

from probes.readings import MIB
from probes.vendors.exporter import MHZ, PERCENT, Exported, Exporter, fields

_NAMES = fields(
    "npu_chip_info_",
    "ascend",
    temperature="temperature",
    power="power",
    utilization=("utilization", PERCENT),
    aicore_current_freq=("clock", MHZ),
    health_status="healthy",
    total_memory=("ddr_total", MIB),
    used_memory=("ddr_used", MIB),
    hbm_total_memory=("hbm_total", MIB),
    hbm_used_memory=("hbm_used", MIB),
    hbm_temperature="memory_temperature",
    hbm_bandwidth_utilization=("memory_utilization", PERCENT),
)


def _labels(card: Exported) -> dict[str, str | None]:
    traits = card.traits
    return {
        "id": traits.get("minor", "").replace(" ", ","),
        "model_name": traits.get("fullName"),
        "vdie_id": traits.get("uuid"),
        "pcie_bus_info": str(card.address).upper(),
        **dict(zip(("namespace", "pod_name", "container_name"), card.owner, strict=True)),
    }


EXPORTER = Exporter(labels=_labels, names=_NAMES)
