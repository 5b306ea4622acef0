"""Readings that sysfs has: AER for every card, and RDMA counters."""

from __future__ import annotations

import re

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
    """One file that fails, as with EINVAL or "N/A (no PMA)", costs that one sample."""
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


def add_rdma_counters(devices: HostRoot, readings: Readings) -> None:
    for path in devices.glob("*/ports/*"):
        port = devices.at(path)
        homes = {name: f"{folder}/{name}" for folder in _COUNTERS for name in port.names(folder) or ()}
        names = [name for name in (*RDMA_TRAFFIC, *RDMA_ERRORS) if name in homes]
        texts = port.texts([homes[name] for name in names])
        counts = {name: number(text, readings) for name, text in zip(names, texts, strict=True)}
        # The two data counters are in units of four bytes.
        readings.ports[path.replace("/ports/", "/")] = {
            name: count * 4 if name.endswith("_data") else count
            for name, count in counts.items()
            if count is not None
        }
