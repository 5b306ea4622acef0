"""How the driver's files reach a container: by CDI, as mounts, or through the vendor's own runtime."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from agent.decide.partitions import partitions_of
from agent.memory import Card
from agent.offer import CdiDevice, CdiSpec, Mount, Offer
from probes.cdi import DIRECTORIES
from probes.facts import VendorFacts
from probes.nodes import DeviceNode
from probes.runtime import Runtime

Way = Literal["cdi", "mounts", "runtime"]


def cdi_spec(vendor: VendorFacts, cards: Mapping[str, Card]) -> CdiSpec | None:
    devices = tuple(_cdi_devices(vendor, cards))
    if not devices or not _complete(vendor.shared_nodes):
        return None
    shared = tuple(node.path for node in vendor.shared_nodes if node.usable)
    mounts = _mounts(vendor, lasting_only=False)
    return CdiSpec(f"accelnode.io/{vendor.name}", devices, shared, mounts, _idle_env(vendor))


def _cdi_devices(vendor: VendorFacts, cards: Mapping[str, Card]) -> Iterator[CdiDevice]:
    # An excluded card keeps its number, so that excluding it gives no container another card.
    roles, usable = {card.role for card in vendor.cards}, vendor.cards
    numbered = [d for d in vendor.devices if d.role in roles and (d.managed or d.excluded)]
    for index, device in enumerate(numbered):
        nodes = tuple(node.path for node in device.nodes if node.usable)
        card = cards.get(str(device.address), Card(vendor.name))
        if nodes and device in usable and _complete(device.nodes):
            names = str(index), str(device.address), card.id, device.identity.uuid, *device.rdma_devices
            yield CdiDevice(tuple(dict.fromkeys(filter(None, names))), nodes)
            for number, part in enumerate(partitions_of(device, card) or ()):
                if part.nodes:
                    yield CdiDevice((f"{index}:{number}", part.uuid), (*nodes, *part.nodes), whole=False)


def _complete(nodes: Iterable[DeviceNode]) -> bool:
    """A container had better not start than start without a node that it needs."""
    return all(node.usable or not node.required for node in nodes)


def _mounts(vendor: VendorFacts, *, lasting_only: bool) -> tuple[Mount, ...]:
    files = (file for file in vendor.files if file.lasting or not lasting_only)
    return (
        *(Mount(*pair) for pair in vendor.mounts),
        *(Mount(file.host_path, file.container_path, writable=file.socket) for file in files),
    )


def _idle_env(vendor: VendorFacts) -> Mapping[str, str]:
    """A pod may still run under the vendor's runtime, which would trip over files that are already there."""
    runtime = vendor.profile.container.runtime
    return runtime.idle_env if runtime and vendor.has_runtime and vendor.files else {}


def runs_by_default(vendor: VendorFacts, runtime: Runtime | None) -> bool:
    own = vendor.profile.container.runtime
    if own is None or runtime is None:
        return False
    program = os.path.basename(runtime.default_program or "")
    return runtime.default_handler == own.name or any(os.path.basename(p) == program for p in own.programs)


class Delivery(Struct, frozen=True):
    wanted: Way | Literal["auto"]
    runtime: Runtime | None
    cdi_directory: str | None  # as the host names it; None while specs cannot be written

    @property
    def reads_our_specs(self) -> bool | None:
        if self.cdi_directory is None:
            return False
        if self.runtime is None or not self.runtime.cdi:
            return self.runtime.cdi if self.runtime else None
        read = {each.removeprefix("/var").rstrip("/") for each in self.runtime.cdi_directories or DIRECTORIES}
        return self.cdi_directory.removeprefix("/var") in read

    def way(self, vendor: VendorFacts) -> Way:
        if self.wanted != "auto":
            return self.wanted
        if runs_by_default(vendor, self.runtime):
            return "runtime"
        # A runtime without CDI ignores the request and starts the container, so doubt means mounts.
        return "cdi" if self.reads_our_specs and vendor.files else "mounts"

    def equip(self, offer: Offer, vendor: VendorFacts, spec: CdiSpec | None) -> Offer:
        way, runtime = self.way(vendor), vendor.profile.container.runtime
        if way == "runtime":
            env = {**offer.env, **(runtime.env if runtime else {})}
            return replace(offer, env=env, mounts=tuple(Mount(*pair) for pair in vendor.mounts))
        offer = replace(offer, env={**offer.env, **_idle_env(vendor)})
        if way == "cdi" and spec:
            return replace(offer, cdi_kind=spec.kind)
        # The kubelet replays this answer after a reboot, perhaps under another driver version.
        return replace(offer, mounts=_mounts(vendor, lasting_only=True))
