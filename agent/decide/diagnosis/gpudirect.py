"""The verdict on GPUDirect RDMA for each accelerator, and what the labels may promise because of it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from msgspec.structs import replace

from agent.decide.components import offered_route
from agent.decide.diagnosis import data_direct
from agent.decide.diagnosis.context import Context
from agent.decide.diagnosis.peermem import is_unregistered, unreached
from agent.decide.diagnosis.platforms import rule_of
from agent.decide.labels import published_route, weakest_route
from agent.decide.silence import NOT_ANSWERING
from agent.state import GpuDirect, PathVerdict, VendorState
from modules.verdict import Verdict
from probes.facts import Device, HostFacts, VendorFacts
from probes.gpudirect import can_use_dmabuf, has_builtin_client, has_route, limit_of, uses_peer_api
from probes.other_nics import OtherNic
from probes.topology import Distance, Pair

_WORKS = {
    "peermem": "works by peer memory",
    "dmabuf": "eligible by DMA-BUF",
    "builtin": "built into the driver",
}


class Answer(NamedTuple):
    verdict: Literal["peermem", "dmabuf", "builtin", "broken", "unknown", "none"]
    message: str
    promise: GpuDirect | None  # the label's value; None: unknown, so there is no label


def _none(message: str) -> Answer:
    return Answer("none", message, "none")


def _broken(message: str) -> Answer:
    return Answer("broken", message, "none")


def _unknown(message: str, promise: GpuDirect | None = None) -> Answer:
    return Answer("unknown", message, promise)


def with_promises(context: Context, paths: Sequence[PathVerdict]) -> list[VendorState]:
    """The vendors' states, with `gpudirect` set to the value that their labels should have."""
    return [
        replace(state, gpudirect=_promise_of(context, vendor, paths))
        for vendor, state in zip(context.facts.vendors, context.vendors, strict=True)
    ]


def _promise_of(context: Context, vendor: VendorFacts, paths: Iterable[PathVerdict]) -> GpuDirect | None:
    """The weakest route among the vendor's accelerators. `paths` lacks the vendors that are not in use."""
    if not has_route(vendor):
        return None
    promises = [path.promise for path in paths if path.accelerator.vendor == vendor.name]
    return weakest_route(promises or (each.promise for _, _, each in answers(context, vendor)))


def answers(context: Context, vendor: VendorFacts) -> list[tuple[Device, Pair | None, Answer]]:
    pairs = {pair.accelerator.device.address: pair for pair in context.topology.pairs}
    cards = ((card, pairs.get(card.address)) for card in vendor.cards if card.role == "accelerator")
    return [(card, pair, _answer(context, vendor, card, pair)) for card, pair in cards]


def _answer(context: Context, vendor: VendorFacts, card: Device, pair: Pair | None) -> Answer:
    facts = context.facts
    if vendor.profile.gpudirect.own_ports:
        return _none("it uses no NIC of the host")
    if pair is None and not facts.other_nics:
        ports = any(device.role == "vm-network" for device in facts.devices)
        return _none("this host has no RDMA NIC" + ", only the VM's own network port" * ports)
    if limit := limit_of(facts, "none", *(pair.cards if pair else (card,))):
        return _none(limit.why)
    if not has_route(vendor):
        return _unknown("no way to do it is known for this vendor")
    if pair is None:
        return _unknown(
            f"no profile in use covers this host's RDMA devices, such as {_named(facts.other_nics[0])}"
        )
    if pair.nearer:
        return _unknown(f"its nearest RDMA device is {_named(pair.nearer)}, which no profile in use covers")
    return _of_pair(context, vendor, pair)


def _named(nic: OtherNic) -> str:
    return f"{nic.name} ({nic.driver or nic.address})"


def _of_pair(context: Context, vendor: VendorFacts, pair: Pair) -> Answer:
    facts, state = context.facts, context.state_of(vendor.name)
    doubt, dmabuf = limit_of(facts, "unknown", *pair.cards), can_use_dmabuf(facts, vendor, pair)
    peermem, by_api = state.components["peermem"], uses_peer_api(facts.vendor_of(pair.nic.device))
    offered = offered_route(facts, vendor, peermem, pair.nic.device)
    needed = [_device(context, card) for card in pair.cards]
    silent = next((each for each in needed if each.reason == NOT_ANSWERING), None)
    if by_api and not (dmabuf or doubt or silent):
        needed.append(peermem)
    troubles = [each for each in needed if not each.done]
    for trouble in troubles:
        if not trouble.because("unknown", NOT_ANSWERING) and facts.kernel.modules is not None:
            not_loaded = trouble.because("loading", "snapshot")
            return _broken("a module is not loaded" if not_loaded else trouble.message)
    if silent:
        return _unknown(silent.message, published_route(context.memory, vendor.name))
    if doubt:
        return _unknown(doubt.why)
    route = _route(offered, pair, dmabuf=dmabuf)
    if route == "peermem" and is_unregistered(facts, vendor):
        return _broken("peer memory is loaded but not registered")
    if pair.nic.down:
        cabled = any(context.is_cabled(pair.nic.device, port) for port in pair.nic.device.ports)
        return _broken("the NIC's port is down") if cabled else _none("the NIC's port has never had a link")
    obstacle = _path_obstacle(facts, pair)
    if obstacle and obstacle.verdict == "broken":
        return obstacle
    # An unreadable file does not remove the label. An obstacle whose effect is unknown does.
    promise: GpuDirect | None = "none" if "none" in (offered, route) else None if obstacle else route
    if troubles:
        return _unknown(troubles[0].message, promise)
    if route == "none" and by_api and has_builtin_client(facts, vendor) is None:
        return _unknown("whether the RDMA stack has the peer-memory API cannot be read")
    if route == "none":
        return _none(peermem.message if by_api else unreached(facts, pair))
    if obstacle:
        return obstacle._replace(promise=promise)
    works = _WORKS[route]
    if route == "dmabuf" and data_direct.is_in_use(pair):
        works += ", through Data Direct"
    if condition := _unread(facts, pair):
        return _unknown(f"{works}, if {condition}", promise)
    return Answer(route, works, promise)


def _route(loaded: GpuDirect | None, pair: Pair, *, dmabuf: bool) -> GpuDirect:
    """The route that this pair uses. `loaded` is what the modules offer; Data Direct needs DMA-BUF."""
    if loaded in ("peermem", "builtin") and not (dmabuf and data_direct.is_in_use(pair)):
        return loaded
    return "dmabuf" if dmabuf else "none"


def _path_obstacle(facts: HostFacts, pair: Pair) -> Answer | None:
    rule = rule_of(facts, pair)
    if rule == "unknown":
        return _unknown(
            f"what it needs of ACS and the IOMMU on this {facts.platform.architecture} host is not known"
        )
    if rule == "hypervisor":
        return _unknown("ACS or the IOMMU is on in this VM, so it depends on how the hypervisor has set ATS")
    if rule == "coherent" and (finding := data_direct.finding(facts, pair)):
        answer = _broken if finding.severity == "error" else _unknown
        return answer("ACS or the IOMMU is not set as Data Direct needs")
    if rule == "x86" and pair.distance <= Distance.PXB and pair.redirecting:
        return _broken(f"ACS redirects at {pair.redirecting[0]}")
    if facts.platform.desktop_cpu and pair.distance > Distance.PXB:
        return _unknown(
            "its traffic would cross an Intel desktop CPU, which may not pass reads between cards"
        )
    if pair.crosses_sockets:
        return _unknown("its traffic would cross between CPU sockets, where it is slow or fails")
    return None


def _unread(facts: HostFacts, pair: Pair) -> str | None:
    """The condition for GPUDirect that could not be verified, in words, or None."""
    if unread_bridges(facts, pair):
        return "ACS is set as Data Direct needs" if data_direct.is_in_use(pair) else "ACS is off"
    return None if any(port.up for port in pair.nic.device.ports) else "the port is up"


def unread_bridges(facts: HostFacts, pair: Pair) -> list[str]:
    """The bridges whose ACS setting decides the verdict and could not be read."""
    rule = rule_of(facts, pair)
    deciding = pair.path if rule == "x86" else data_direct.ports(pair) if rule == "coherent" else ()
    return [port.address for port in deciding if port.redirects is None] if pair.visible else []


def _device(context: Context, device: Device) -> Verdict:
    return next(each.verdict for each in context.state_of(device.vendor).devices if each.device is device)
