"""The labels of dcgm-exporter. Its names are in counter_fields.yaml."""

from __future__ import annotations

import re
from collections.abc import Sequence

from probes.vendors.exporter import Exported, Exporter, dcgm_style_labels


def _last_xid(faults: Sequence[tuple[float, str]]) -> dict[str, float]:
    xids = [(at, int(code[4:])) for at, code in faults if code.startswith("xid-") and code[4:].isdecimal()]
    return {"last_xid": max(xids, default=(0, 0))[1]}  # 0 is dcgm-exporter's way to say that there was none


def _labels(card: Exported) -> dict[str, str | None]:
    labels = dcgm_style_labels(card, index_label="gpu", device_prefix="nvidia")
    if card.instance:
        labels |= {"GPU_I_ID": str(card.instance.number), "GPU_I_PROFILE": card.instance.shape}
    return labels


EXPORTER = Exporter(
    labels=_labels,
    fault_values=_last_xid,
    per_instance=True,
    instance_in_log=re.compile(r"Xid \([^)]* GPU-I:([0-9]{1,4})\b"),
)
