"""Readings under the vendors' own metric names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from prometheus_client.core import Metric

from agent.memory import Fault
from agent.metrics.counters import Counter
from agent.metrics.exporters import FIELDS, LABEL_FIELDS, LABELS, VENDOR_NAMES, traits_of, values_of
from agent.metrics.readings import Measured


def compatible_families(
    devices: Sequence[Measured],
    faults: Mapping[str, Mapping[str, Fault]],
    counters: Sequence[Counter],
    node: str,
    *,
    vendor_names: bool,
) -> Iterator[Metric]:
    series = [
        (counter.field, counter.help, FIELDS[counter.source])
        for counter in counters
        if counter.type != "label"
    ]
    if vendor_names:
        series += [
            (name, f"As the vendor's exporter has it: {f.reading}.", f) for name, f in VENDOR_NAMES.items()
        ]
    rows = []
    for device in devices:
        if series and device.vendor.name in LABELS:
            values = values_of(device, faults.get(str(device.state.device.address), {}))
            labels = LABELS[device.vendor.name](device, node) | dict(_label_rows(device, values, counters))
            rows.append((device.vendor.name, values, {key: value for key, value in labels.items() if value}))
    for name, about, field in series:
        family = Metric(name, about, "gauge")
        for vendor, values, known in rows:
            if vendor == field.vendor and (value := field.value(values)) is not None:
                family.add_sample(name, known, value)
        yield family


def _label_rows(
    device: Measured, values: Mapping[str, float], counters: Sequence[Counter]
) -> Iterator[tuple[str, str | None]]:
    for name, source in ((each.field, each.source) for each in counters if each.type == "label"):
        if source in LABEL_FIELDS and LABEL_FIELDS[source][0] == device.vendor.name:
            yield name, traits_of(device).get(LABEL_FIELDS[source][1])
        elif source in FIELDS and FIELDS[source].vendor == device.vendor.name:
            value = FIELDS[source].value(values)
            yield name, None if value is None else f"{value:.15g}"
