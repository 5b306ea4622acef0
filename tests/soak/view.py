"""The agent's outputs at one moment: status, metrics, device lists, Node and files."""

import json
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from tests.soak.hardware import MELLANOX

_SERIES = ("accelnode_resource_devices{", "accelnode_device_ready{")


@dataclass
class View:
    status: dict
    metrics: dict  # by name and the values of the labels, in the order of their names
    offers: dict  # by resource and id, whether a device is healthy
    rdma_nodes: set  # that a pod of the RDMA pool would get
    node: dict
    features: dict | None  # None: the newest configuration's feature file is not there
    stored: str  # state.json

    @property
    def devices(self):
        return {each["address"]: each for vendor in self.status["vendors"] for each in vendor["devices"]}

    def component(self, vendor, name):
        found = (each["components"] for each in self.status["vendors"] if each["name"] == vendor.name)
        return next(found, {}).get(name, {})


def take_view(rig):
    """None if the agent does not answer."""
    health, status, page = map(rig.daemon.get, ("/healthz", "/status", "/metrics"))
    if None in (health, status, page):
        return None
    offers, features = rig.kubelet.offers, rig.config.feature_file
    slot = next((name for name, healthy in offers.get(MELLANOX.resource, {}).items() if healthy), None)
    return View(
        status=json.loads(status),
        metrics=_samples(page),
        offers=offers,
        rdma_nodes=(slot and rig.kubelet.allocate(MELLANOX.resource, slot)) or set(),
        node=rig.api.node,
        features=_features(features.read_text()) if features.exists() else None,
        stored=rig.state_file.read_text() if rig.state_file.exists() else "",
    )


def _samples(page):
    # The whole page takes long to parse, and this is done at every poll.
    lines = "\n".join(line for line in page.splitlines() if line.startswith(_SERIES))
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(lines)
        for sample in family.samples
    }


def _features(text):
    return dict(line.split("=", 1) for line in text.splitlines() if not line.startswith("#"))
