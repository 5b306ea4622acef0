"""Readings that sysfs has: AER for every card, and RDMA counters."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import get_args

from probes.profile import RdmaRules, TrafficCounter
from probes.readings import Readings
from probes.root import HostRoot, parse_fields
from probes.vendors import sources

_AER = {
    "aer_correctable": ("aer_dev_correctable", "TOTAL_ERR_COR"),
    "aer_nonfatal": ("aer_dev_nonfatal", "TOTAL_ERR_NONFATAL"),
    "aer_fatal": ("aer_dev_fatal", "TOTAL_ERR_FATAL"),
}
_COUNTERS = ("hw_counters", "counters")
RDMA_TRAFFIC = ("port_xmit_data", "port_rcv_data", "port_xmit_packets", "port_rcv_packets")
_TRAFFIC_KEYS: Mapping[str, str] = dict(zip(get_args(TrafficCounter), RDMA_TRAFFIC, strict=True))
RDMA_ERRORS = (
    *("symbol_error", "link_downed", "link_error_recovery", "local_link_integrity_errors", "VL15_dropped"),
    *(
        "port_rcv_errors",
        "port_rcv_remote_physical_errors",
        "port_xmit_discards",
        "excessive_buffer_overrun_errors",
    ),
    *("out_of_buffer", "out_of_sequence", "packet_seq_err", "local_ack_timeout_err", "rnr_nak_retry_err"),
)


def number(text: str | None, readings: Readings) -> int | None:
    """Parses a counter. A bad value, such as "N/A (no PMA)" or a failed read, is counted and skipped."""
    if text and re.fullmatch(r"-?[0-9]{1,20}", text):
        return int(text)
    readings.errors += 1
    return None


def add_aer(entry: HostRoot, readings: Readings) -> None:
    texts = entry.texts([file for file, _ in _AER.values()])
    for (name, (_, key)), text in zip(_AER.items(), texts, strict=True):
        if re.fullmatch(r"[0-9]{1,20}", total := parse_fields(text, " ").get(key, "")):
            readings.values[name] = int(total)


def add_hwmon(entry: HostRoot, readings: Readings) -> None:
    sources()["hwmon"].load().add_readings(entry, readings)


def add_rdma_firmware(devices: HostRoot, readings: Readings) -> None:
    for version in filter(None, devices.texts(devices.glob("*/fw_ver"))):
        readings.traits["firmware"] = version


def add_rdma_counters(devices: HostRoot, readings: Readings, rules: RdmaRules | None = None) -> None:
    """Adds each port's counters. Traffic goes under InfiniBand's names, whatever the driver calls it."""
    rules = rules or RdmaRules()
    sums = {_TRAFFIC_KEYS[key]: names for key, names in rules.traffic.items()}
    own = (*rules.errors, *(name for names in sums.values() for name in names))
    for path in devices.glob("*/ports/*"):
        folders = [f"{path}/{folder}" for folder in _COUNTERS]
        folders[:0] = [f"{path.partition('/')[0]}/hw_counters"] if own else []  # some count by device
        homes = {name: f"{folder}/{name}" for folder in folders for name in devices.names(folder) or ()}
        names = [name for name in dict.fromkeys((*RDMA_TRAFFIC, *RDMA_ERRORS, *own)) if name in homes]
        texts = zip(names, devices.texts([homes[name] for name in names]), strict=True)
        read = {name: count for name, text in texts if (count := number(text, readings)) is not None}
        # InfiniBand's two data counters are in units of four bytes.
        counts: dict[str, float] = {
            name: read[name] * (4 if name in RDMA_TRAFFIC[:2] else 1)
            for name in (*RDMA_TRAFFIC, *RDMA_ERRORS, *rules.errors)
            if name in read
        }
        for total, parts in sums.items():
            present = [name for name in parts if name in homes]
            if present and all(name in read for name in present):  # a partial sum would look like a reset
                counts[total] = sum(read[name] for name in present)
        readings.ports[path.replace("/ports/", "/")] = counts
