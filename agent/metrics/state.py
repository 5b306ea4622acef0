"""The node state as metrics."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import get_args

from prometheus_client.core import GaugeMetricFamily

from agent.state import NodeState
from modules.verdict import State, Verdict


def gauge(name: str, about: str, labels: str, rows: Iterable[tuple[object, ...]]) -> GaugeMetricFamily:
    """Each row is the label values, then the sample. An unknown label is empty."""
    family = GaugeMetricFamily(f"accelnode_{name}", about)
    names = labels.split()
    for *values, sample in rows:
        assert isinstance(sample, (int, float))
        texts = ["" if value is None else str(value) for value in values]
        family.add_sample(family.name, dict(zip(names, texts, strict=False)), sample)
    return family


def state_metrics(state: NodeState, outputs: Mapping[str, Verdict]) -> Iterator[GaugeMetricFamily]:
    yield gauge(
        "ready", "Whether every driver is verified and every resource served.", "", [(state.condition.done,)]
    )
    yield from _inventory(state)
    components = [(v.name, name, verdict) for v in state.vendors for name, verdict in v.components.items()]
    yield gauge(
        "component_state",
        "1 for the state that a component is in, 0 for the others.",
        "vendor component state",
        ((vendor, name, each, v.state == each) for vendor, name, v in components for each in get_args(State)),
    )
    yield gauge(
        "component_info",
        "Why a component is in its state.",
        "vendor component reason",
        ((vendor, name, verdict.reason, 1) for vendor, name, verdict in components),
    )
    wanted = {(s.vendor, s.module): s for s in state.steps if s.module and s.state != "skipped"}
    yield gauge(
        "module_loaded",
        "Whether a wanted kernel module is loaded.",
        "vendor module",
        ((*key, step.state == "loaded") for key, step in wanted.items() if step.verdict.reason != "unknown"),
    )
    yield gauge(
        "resource_devices",
        "Devices offered to the kubelet.",
        "resource health",
        (
            (offer.resource, health, count)
            for offer in state.offers.values()
            if not offer.yielded
            for health, count in (
                ("healthy", offer.healthy),
                ("unhealthy", len(offer.devices) - offer.healthy),
            )
        ),
    )
    yield gauge(
        "resource_displaced",
        "1 while another plugin has taken a resource whose limits HAMi should enforce.",
        "resource by",
        (
            (name, state.other_plugins.get(name), 1)
            for vendor in state.vendors
            for name, verdict in vendor.resources.items()
            if verdict.reason == "displaced"
        ),
    )
    yield gauge(
        "hold",
        "1 for each hold on a vendor's driver.",
        "vendor by",
        sorted({(h.vendor, h.by, 1) for h in state.holds}),
    )
    yield gauge(
        "gpudirect_verdict",
        "Whether an accelerator can do GPUDirect RDMA.",
        "vendor address nic distance verdict",
        (
            (
                p.accelerator.vendor,
                p.accelerator.address,
                p.pair and p.pair.nic.device.address,
                p.pair and p.pair.distance.name,
                p.verdict,
                1,
            )
            for p in state.diagnosis.paths
        ),
    )
    yield from _checks(state)
    yield gauge(
        "finding",
        "1 for each current finding.",
        "code severity subject",
        sorted({(finding.code, finding.severity, finding.subject, 1) for finding in state.findings}),
    )
    yield gauge(
        "output_up",
        "Whether an output is being written.",
        "output",
        ((n, v.done) for n, v in outputs.items()),
    )


def _checks(state: NodeState) -> Iterator[GaugeMetricFamily]:
    exercised = state.diagnosis.exercised
    checks = [check for stored in exercised.values() for check in stored.checks]
    yield gauge(
        "gpudirect_proven",
        "1 if data has moved between an accelerator and its NIC in this boot, with this driver.",
        "vendor address",
        ((p.accelerator.vendor, p.accelerator.address, p.proven) for p in state.diagnosis.paths),
    )
    yield gauge(
        "check_result",
        "1 for the last result of each test of `accelnode check`.",
        "name subject result",
        ((check.name, check.subject, check.result, 1) for check in checks),
    )
    yield gauge(
        "check_bytes_per_second",
        "A rate that `accelnode check` has measured.",
        "name subject direction",
        ((check.name, check.subject, *rate) for check in checks for rate in check.rates.items()),
    )
    yield gauge(
        "check_timestamp_seconds",
        "When a card or a path was last tested.",
        "subject",
        ((subject, stored.at) for subject, stored in exercised.items()),
    )
    yield gauge(
        "device_under_test",
        "1 for each card that is kept from pods for a check.",
        "vendor address",
        ((vendor.name, address, 1) for vendor in state.vendors for address in sorted(vendor.under_test)),
    )


def _inventory(state: NodeState) -> Iterator[GaugeMetricFamily]:
    devices = [(each.device, each.verdict) for vendor in state.vendors for each in vendor.devices]
    yield gauge(
        "device_info",
        "A supported PCI function.",
        "vendor address role device_id model uuid driver numa_node",
        (
            (d.vendor, d.address, d.role, f.device_id, d.model, d.identity.uuid, f.driver, f.numa_node, 1)
            for d, f in ((device, device.function) for device, _ in devices)
        ),
    )
    yield gauge(
        "device_ready",
        "Whether a device that the agent manages is verified.",
        "vendor address",
        ((d.vendor, d.address, v.state == "ready") for d, v in devices if v.state != "skipped"),
    )
    yield gauge(
        "driver_info",
        "The version of a loaded driver.",
        "vendor version",
        ((vendor.name, vendor.driver_version, 1) for vendor in state.vendors if vendor.driver_version),
    )
    yield gauge(
        "gpudirect_info",
        "How a vendor's accelerators do RDMA.",
        "vendor route",
        ((vendor.name, vendor.gpudirect, 1) for vendor in state.vendors if vendor.gpudirect),
    )
