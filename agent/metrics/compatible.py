"""Readings under the vendors' own metric names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from prometheus_client.core import Metric

from agent.metrics.counter_fields import counter_fields
from agent.metrics.counters import Counter
from agent.metrics.exporters import exporter_of, labels_of, traits_of, values_of
from agent.metrics.fault_labels import fault_labels, faults_of
from agent.metrics.readings import Measured
from agent.persistence.memory import Fault
from probes.vendors.failure import PackageError, exporter_failures


def compatible_families(
    devices: Sequence[Measured],
    faults: Mapping[str, Mapping[str, Fault]],
    counters: Sequence[Counter],
    node: str,
    *,
    vendor_names: bool,
    log_readable: bool = True,
) -> Iterator[Metric]:
    listed = [each for each in counters if each.type != "label"]
    families = {each.field: Metric(each.field, each.help, "gauge") for each in listed}
    asked = {each.field: counter_fields().fields[each.source] for each in listed}
    failures = {}
    for device in devices:
        vendor = device.vendor.name
        fields = {name: field for name, field in asked.items() if field.vendor == vendor}
        try:
            if not (fields or vendor_names) or (exporter := exporter_of(vendor)) is None:
                continue
            rows = []
            for part in (exporter.per_instance and device.instances) or [device]:
                own = faults_of(part, exporter, faults.get(str(device.state.device.address), {}))
                values = values_of(part, own)
                labels = labels_of(exporter, part, node) | dict(_label_rows(part, values, counters))
                rows.append(({key: value for key, value in labels.items() if value}, values, own))
        except PackageError as error:
            failures[vendor] = str(error)
            continue
        for name, field in {**fields, **(exporter.names if vendor_names else {})}.items():
            if name not in families:
                families[name] = Metric(name, f"As the vendor's exporter has it: {field.reading}.", "gauge")
            for known, values, own in rows:
                if (value := field.value(values)) is None:
                    continue
                if not field.fault:
                    families[name].add_sample(name, known, value)
                elif value or log_readable:  # a 0 from an unreadable log would look like "no fault"
                    about = fault_labels(vendor, field.fault, int(value), own)
                    families[name].add_sample(name, known | about, value)
    exporter_failures.update(failures)
    for vendor in exporter_failures.keys() - failures.keys():
        exporter_failures.pop(vendor, None)
    yield from families.values()


def _label_rows(
    device: Measured, values: Mapping[str, float], counters: Sequence[Counter]
) -> Iterator[tuple[str, str | None]]:
    for name, source in ((each.field, each.source) for each in counters if each.type == "label"):
        vendor, trait = counter_fields().label_fields.get(source, (None, ""))
        if vendor == device.vendor.name:
            yield name, traits_of(device).get(trait)
        elif (field := counter_fields().fields.get(source)) and field.vendor == device.vendor.name:
            value = field.value(values)
            yield name, None if value is None else f"{value:.15g}"
