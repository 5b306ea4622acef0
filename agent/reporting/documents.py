"""The JSON that commands print and that /status serves. Its field names are an interface."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from agent.state import DeviceState, Diagnosis, NodeState, Sample, VendorState
from modules.plan import Step
from modules.verdict import Verdict
from probes.facts import Device
from probes.rdma import read_partition_identity
from probes.root import HostRoot
from probes.text import timestamp
from probes.topology import Topology, distance

Json = dict[str, Any]


def device_json(device: Device) -> Json:
    function = device.function
    return {
        "address": str(function.address),
        "vendor": device.vendor,
        "role": device.role,
        "vendorId": function.vendor_id,
        "deviceId": function.device_id,
        "class": function.class_code,
        "model": device.model,
        "uuid": device.identity.uuid,
        "numaNode": function.numa_node,
        "driver": function.driver,
        "rdmaDevices": list(device.rdma_devices),
        "deviceNodes": [node.path for node in device.nodes if node.present],
        "physicalFunction": str(function.physical_function) if function.physical_function else None,
        "reserved": device.reserved,
        "excluded": device.excluded,
        "attributes": dict(device.attributes),
        "parts": [[node.path for node in unit.nodes if node.present] for unit in device.units],
    }


def probe_json(host: HostRoot, device: Device, *, old: bool = False) -> Json:
    """The device, plus its ports' GUIDs and P_Keys, which are too costly to read in every scan.

    `old` means that the card has stopped answering, so they are not read.
    """
    ports = []
    for port in device.ports:
        entry = host.at(f"{device.function.path}/infiniband/{port.device}/ports/{port.number}")
        askable = port.link_layer == "InfiniBand" and not old
        guid, pkeys = read_partition_identity(entry) if askable else (None, [])
        ports.append(
            {
                "name": port.name,
                "linkLayer": port.link_layer,
                "state": port.state,
                "guid": guid,
                "pkeys": pkeys,
            }
        )
    return {**device_json(device), "interfaces": list(device.interfaces), "ports": ports, "old": old}


def verdict_json(verdict: Verdict) -> Json:
    return {**msgspec.to_builtins(verdict), "evidence": list(verdict.evidence)}


def step_json(step: Step) -> Json:
    return {"name": step.module, "vendor": step.vendor, **verdict_json(step.verdict), "state": step.state}


def labels_json(state: NodeState) -> dict[str, str]:
    return dict(sorted(pair for keys in state.labels.values() for pair in keys.items()))


def _device_state_json(each: DeviceState, state: NodeState, sample: Sample | None) -> Json:
    address = str(each.device.address)
    values = sample.devices[address].values if sample and address in sample.devices else {}
    return {
        **device_json(each.device),
        **verdict_json(each.verdict),
        "healthy": each.healthy,
        "health": state.health_of(each),
        "findings": [finding.fault or finding.code for finding in state.alarms_of(each.device)],
        "old": address in state.facts.silent_cards,
        "faults": [
            {
                "code": code,
                "count": fault.count,
                "active": fault.active,
                "ongoing": fault.ongoing,
                "evidence": fault.line,
            }
            for code, fault in sorted(state.faults.get(address, {}).items())
        ],
        "pods": [dict(zip(("namespace", "pod", "container"), owner, strict=True)) for owner in each.owners],
        "readings": {
            re.sub("_(.)", lambda found: found[1].upper(), name): value for name, value in values.items()
        },
    }


def _vendor_json(vendor: VendorState, state: NodeState, sample: Sample | None) -> Json:
    resources = [
        {"name": offer.resource, "capacity": len(offer.devices), "healthy": offer.healthy}
        for offer in vendor.offers
    ]
    return {
        "name": vendor.name,
        "driverVersion": vendor.driver_version,
        "gpudirect": vendor.gpudirect,
        "components": {name: verdict_json(verdict) for name, verdict in vendor.components.items()},
        "resource": next(iter(resources), None),
        "resources": resources,
        "devices": [_device_state_json(each, state, sample) for each in vendor.devices],
    }


def topology_json(topology: Topology) -> Json:
    places = (*topology.accelerators, *topology.nics)
    names = [
        f"{kind}{n}"
        for kind, some in (("ACC", topology.accelerators), ("NIC", topology.nics))
        for n in range(len(some))
    ]
    return {
        "pairs": [
            {
                "accelerator": str(p.accelerator.device.address),
                "nic": str(p.nic.device.address),
                "distance": p.distance.name,
            }
            for p in topology.pairs
        ],
        "hidden": topology.hidden,
        "devices": [
            {
                "name": name,
                **{
                    key: device_json(place.device)[key]
                    for key in ("address", "vendor", "role", "model", "rdmaDevices")
                },
                "numaNode": place.numa_node,
                "root": place.root,
                "switches": list(place.switches),
                "link": str(place.route.card.current) if place.route.card.current else None,
            }
            for name, place in zip(names, places, strict=True)
        ],
        "distances": {
            str(a.device.address): {str(b.device.address): distance(a, b).name for b in places if b is not a}
            for a in places
        },
    }


def diagnosis_json(diagnosis: Diagnosis) -> Json:
    return {
        "resources": msgspec.to_builtins(list(diagnosis.resources)),
        "gpudirect": [
            {
                "accelerator": str(path.accelerator.address),
                "vendor": path.accelerator.vendor,
                "nic": path.pair and str(path.pair.nic.device.address),
                "distance": path.pair and path.pair.distance.name,
                "iommu": path.pair and path.pair.accelerator.route.iommu,
                "verdict": path.verdict,
                "message": path.message,
                "basis": "inferred" if path.tested_at is None else "proven",
            }
            for path in diagnosis.paths
        ],
        "findings": msgspec.to_builtins(list(diagnosis.findings)),
    }


def status_json(state: NodeState, outputs: Mapping[str, Verdict], samples: Mapping[str, Sample]) -> Json:
    """`outputs` says how publishing itself is going: the cluster, the state file, the wait files."""
    return {
        "ready": state.facts.bus_readable and all(verdict.done for verdict in state.components.values()),
        "health": state.health,
        "troubles": msgspec.to_builtins(list(state.troubles)),
        "nodeGroup": state.node_group,
        "live": state.facts.live,
        "bootId": state.facts.kernel.boot_id,
        "kernel": state.facts.kernel.release,
        "condition": verdict_json(state.condition),
        "faultCondition": state.repair and verdict_json(state.repair),
        "vendors": [_vendor_json(vendor, state, samples.get(vendor.name)) for vendor in state.vendors],
        "missing": [
            {"address": address, "vendor": vendor}
            for vendor, cards in state.missing.items()
            for address in cards
        ],
        "holds": [
            {
                **msgspec.structs.asdict(hold),
                "until": hold.until and timestamp(hold.until),
            }
            for hold in state.holds
        ],
        "modules": [step_json(step) for step in state.steps],
        "labels": labels_json(state),
        **diagnosis_json(state.diagnosis),
        "outputs": {name: verdict_json(verdict) for name, verdict in sorted(outputs.items())},
    }
