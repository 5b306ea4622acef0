"""Readings and faults as vendor-neutral metrics."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from agent.metrics.state import gauge
from agent.persistence.memory import uptime
from agent.state import DeviceState, NodeState, Sample, VendorState
from probes.readings import DIVIDED, Instance, Readings
from probes.readings.sysfs import RDMA_TRAFFIC


class Series(Struct, frozen=True):
    name: str
    about: str
    readings: Mapping[str, str]  # reading -> the value of `label`
    label: str | None = None


def _one(name: str, about: str, reading: str) -> Series:
    return Series(name, about, {reading: ""})


SERIES = (
    Series(
        "device_temperature_celsius",
        "Temperature.",
        {"temperature": "chip", **{f"{each}_temperature": each for each in ("memory", "board", "junction")}},
        "sensor",
    ),
    _one("device_power_watts", "Power drawn.", "power"),
    _one("device_power_limit_watts", "The enforced power limit.", "power_limit"),
    _one("device_energy_joules_total", "Energy used since the driver was loaded.", "energy"),
    *(
        _one(
            f"device_memory_{part}_bytes",
            f"Device memory: {part}.",
            f"memory_{part.replace('size', 'total')}",
        )
        for part in ("size", "used", "free", "reserved")
    ),
    Series(
        "device_utilization_ratio",
        "The share of time that an engine was busy.",
        {
            "utilization": "compute",
            **{f"{each}_utilization": each for each in ("memory", "encoder", "decoder")},
        },
        "engine",
    ),
    Series(
        "device_activity_ratio",
        "The share of an engine's capacity that was used, by the hardware's counters.",
        {f"{each}_activity": each for each in ("compute", "tensor", "memory")},
        "engine",
    ),
    Series("device_clock_hertz", "Clock rate.", {"clock": "compute", "memory_clock": "memory"}, "clock"),
    Series(
        "device_ecc_errors_total",
        "ECC errors.",
        {f"ecc_{each}": each for each in ("corrected", "uncorrected", "deferred")},
        "type",
    ),
    Series(
        "device_bad_pages",
        "Memory pages that were found bad.",
        {f"pages_{each}": each for each in ("retired", "pending", "failed")},
        "state",
    ),
    Series(
        "device_remapped_rows_total",
        "Memory rows that were replaced.",
        {"rows_correctable": "correctable", "rows_uncorrectable": "uncorrectable"},
        "cause",
    ),
    Series("device_links", "NVLink or MLULink ports.", {"links_up": "up", "links_down": "down"}, "state"),
    _one("device_pcie_replays_total", "PCIe replays.", "pcie_replays"),
    Series(
        "device_aer_errors_total",
        "PCIe errors, as AER counts them.",
        {f"aer_{each}": each for each in ("correctable", "nonfatal", "fatal")},
        "severity",
    ),
)
_OF_INSTANCES = tuple(
    replace(each, name=each.name.replace("device_", "partition_"), about=f"{each.about} Of one partition.")
    for each in SERIES
    if each.readings.keys() <= DIVIDED
)
_TRAFFIC = {
    "rdma_port_transmit_bytes_total": "port_xmit_data",
    "rdma_port_receive_bytes_total": "port_rcv_data",
    "rdma_port_transmit_packets_total": "port_xmit_packets",
    "rdma_port_receive_packets_total": "port_rcv_packets",
}
_DEVICE = ("vendor", "address", "namespace", "pod", "container")
_PORT = ("vendor", "address", "port")


class Measured(Struct, frozen=True):
    vendor: VendorState
    state: DeviceState
    readings: Readings
    instance: Instance | None = None  # None: the whole card

    @property
    def instances(self) -> list[Measured]:
        return [replace(self, instance=each) for each in self.readings.instances]

    @property
    def values(self) -> Mapping[str, float]:
        """The readings. An instance has its own, plus those that its card does not divide, such as power."""
        if self.instance is None:
            return self.readings.values
        shared = {name: value for name, value in self.readings.values.items() if name not in DIVIDED}
        return shared | self.instance.values

    @property
    def owner(self) -> tuple[str, str, str]:
        """The container that holds the device. Empty if shared, as a series per pod would overcount it."""
        owners = self.state.owners_of(self.instance) if self.instance else self.state.owners
        return owners[0] if len(owners) == 1 else ("", "", "")

    @property
    def labels(self) -> list[str]:
        return [self.vendor.name, str(self.state.device.address), *self.owner]


def measured(state: NodeState, samples: Mapping[str, Sample]) -> list[Measured]:
    return [
        Measured(vendor, each, samples[vendor.name].devices[str(each.device.address)])
        for vendor in state.vendors
        for each in vendor.devices
        if vendor.name in samples and str(each.device.address) in samples[vendor.name].devices
    ]


def _family(name: str, about: str, labels: tuple[str, ...]) -> CounterMetricFamily | GaugeMetricFamily:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return kind(f"accelnode_{name}", about, labels=labels)


def _families(
    table: Sequence[Series], names: Sequence[str], rows: Sequence[tuple[list[str], Mapping[str, float]]]
) -> Iterator[Metric]:
    labelled = [(dict(zip(names, labels, strict=True)), values) for labels, values in rows]
    for series in table:
        family, name = _family(series.name, series.about, ()), f"accelnode_{series.name}"
        for labels, values in labelled:
            for reading, label in series.readings.items():
                if reading in values:
                    own = labels | {series.label: label} if series.label else labels
                    family.add_sample(name, own, values[reading])
        yield family


def reading_metrics(devices: list[Measured]) -> Iterator[Metric]:
    yield from _families(SERIES, _DEVICE, [(device.labels, device.values) for device in devices])
    instances = [
        ([*replace(device, instance=each).labels, str(each.number), each.shape], each.values)
        for device in devices
        for each in device.readings.instances
    ]
    yield from _families(_OF_INSTANCES, (*_DEVICE, "partition", "shape"), instances)
    ports = [([*d.labels[:2], port], counts) for d in devices for port, counts in d.readings.ports.items()]
    for name, counter in _TRAFFIC.items():
        family = _family(name, f"The port's {counter}.", _PORT)
        for labels, counts in ports:
            if counter in counts:
                family.add_metric(labels, counts[counter])
        yield family
    family = _family("rdma_port_errors_total", "The port's error counters.", ())
    for labels, counts in ports:
        port = dict(zip(_PORT, labels, strict=True))
        for counter in (name for name in counts if name not in RDMA_TRAFFIC):
            family.add_sample(f"{family.name}_total", port | {"counter": counter}, counts[counter])
    yield family


def health_metrics(state: NodeState, read_errors: Mapping[str, int]) -> Iterator[Metric]:
    cards = [
        (vendor.name, str(each.device.address), each) for vendor in state.vendors for each in vendor.devices
    ]
    gone = [(vendor, address) for vendor, found in state.missing.items() for address in found]
    yield gauge(
        "device_healthy",
        "0 if a fault has withdrawn the device, or it has left the bus.",
        "vendor address",
        [
            *((v, a, each.healthy) for v, a, each in cards if each.healthy is not None),
            *((*key, 0) for key in gone),
        ],
    )
    yield gauge(
        "device_degraded",
        "1 for each warning about a device that is still on offer.",
        "vendor address code",
        sorted(
            {
                (vendor, address, finding.fault or finding.code, 1)
                for vendor, address, each in cards
                for finding in state.alarms_of(each.device)
                if finding.severity == "warning" and each.healthy is not False
            }
        ),
    )
    yield gauge(
        "device_allocated",
        "1 for each container that holds the device.",
        " ".join(_DEVICE),
        ((vendor, address, *owner, 1) for vendor, address, each in cards for owner in each.owners),
    )
    if state.attributed is not None:
        yield gauge(
            "pod_attribution_up",
            "Whether the kubelet says which pods hold devices.",
            "",
            [(state.attributed,)],
        )
    vendors = {address: vendor for vendor, address, *_ in (*cards, *gone)}
    faults = [
        ([vendors[a], a, code], f)
        for a, codes in state.faults.items()
        if a in vendors
        for code, f in codes.items()
    ]
    counts = _family("device_faults_total", "Faults since boot.", ("vendor", "address", "code"))
    for labels, fault in faults:
        counts.add_metric(labels, fault.count)
    yield counts
    booted = time.time() - uptime()
    yield gauge(
        "device_last_fault_timestamp_seconds",
        "When a fault was last seen.",
        "vendor address code",
        ((*labels, round(booted + fault.at)) for labels, fault in faults),
    )
    ports = [(v, a, port) for v, a, each in cards for port in each.device.ports]
    linkless = {vendor.name for vendor in state.facts.vendors if vendor.profile.rdma.always_active}
    yield gauge(
        "rdma_port_up",
        "Whether the port is active.",
        " ".join(_PORT),
        ((v, a, port.name, port.up) for v, a, port in ports if port.up is not None and v not in linkless),
    )
    yield gauge(
        "rdma_port_rate_bytes_per_second",
        "The signalling rate of an active port.",
        " ".join(_PORT),
        ((v, a, port.name, rate * 1e9 / 8) for v, a, port in ports if (rate := port.gigabits) is not None),
    )
    errors = _family("read_errors_total", "Reads and calls that failed, and were left out.", ("vendor",))
    for vendor, count in read_errors.items():
        errors.add_metric([vendor], count)
    yield errors
