"""The labels of dcgm-exporter. Its names are in counter_fields.yaml."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from probes.vendors.exporter import Exporter, dcgm_style_labels


def _last_xid(faults: Sequence[tuple[float, str]]) -> dict[str, float]:
    xids = [(at, int(code[4:])) for at, code in faults if code.startswith("xid-") and code[4:].isdecimal()]
    return {"last_xid": max(xids, default=(0, 0))[1]}  # 0 is dcgm-exporter's way to say that there was none


EXPORTER = Exporter(
    labels=partial(dcgm_style_labels, index_label="gpu", device_prefix="nvidia"),
    fault_values=_last_xid,
)
