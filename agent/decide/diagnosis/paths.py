"""Findings about the PCIe path from each accelerator to its NIC, and the verdict on GPUDirect RDMA."""

from __future__ import annotations

from collections.abc import Iterator

from agent.decide.diagnosis import data_direct, gpudirect
from agent.decide.diagnosis.context import Context
from agent.decide.diagnosis.drivers import unknown
from agent.decide.diagnosis.platforms import rule_of
from agent.decide.diagnosis.proof import with_proof
from agent.state import Finding, PathVerdict
from probes.gpudirect import counts_on_gpudirect, has_route
from probes.topology import Distance, Pair


def diagnose(context: Context) -> Iterator[Finding]:
    facts, pairs = context.facts, pairs_in_use(context)
    rules = [(pair, rule_of(facts, pair)) for pair in pairs]
    yield from _access_control(context, [pair for pair, rule in rules if rule == "x86"])
    yield from filter(None, (data_direct.finding(facts, pair) for pair, rule in rules if rule == "coherent"))
    if unread := sorted({bridge for pair in pairs for bridge in gpudirect.unread_bridges(facts, pair)}):
        evidence = f"the configuration space of {len(unread)} bridges, such as {unread[0]}, cannot be read"
        yield unknown("ACS", evidence)
    # NCCL treats a coherent link to the CPU like a shared switch, so only crossing sockets matters there.
    known = ((pair, rule) for pair, rule in rules if rule != "unknown")
    yield from _placement([pair for pair, rule in known if rule != "coherent" or pair.crosses_sockets])


def pairs_in_use(context: Context) -> list[Pair]:
    """The accelerator-NIC pairs that have a way to do GPUDirect RDMA."""
    vendors = {vendor.name for vendor, _ in context.in_use() if has_route(vendor)}
    return [
        pair
        for pair in context.topology.pairs
        if pair.accelerator.device.vendor in vendors and counts_on_gpudirect(context.facts, pair)
    ]


def _name(pair: Pair) -> str:
    return f"{pair.accelerator.device.address} to {pair.nic.device.address}"


def _acs_remedy(context: Context, bridge: str) -> str:
    if context.facts.platform.virtual:
        return "A VM needs ACS. Have the hypervisor's owner turn on ATS in the NIC, and let ACS pass it."
    return f"Turn ACS off in the firmware setup, or at each boot: `setpci -s {bridge} ECAP_ACS+0x6.w=0000`."


def _access_control(context: Context, pairs: list[Pair]) -> Iterator[Finding]:
    crossings: dict[str, list[Pair]] = {}
    for pair in pairs:
        for bridge in pair.redirecting:
            crossings.setdefault(bridge, []).append(pair)
    for bridge, crossing in sorted(crossings.items()):
        # Only a warning if the traffic has to cross the root complex anyway.
        switched = any(pair.distance <= Distance.PXB for pair in crossing)
        iommu = crossing[0].accelerator.route.iommu or "unknown"
        yield Finding(
            "acs-redirect",
            "error" if switched else "warning",
            bridge,
            f"ACS redirects the traffic of {', '.join(map(_name, crossing))} at this bridge; IOMMU: {iommu}",
            _acs_remedy(context, bridge),
        )
    for nic in () if context.topology.accelerators else context.topology.nics:
        for port in nic.route.bridges:
            if port.redirects and not nic.hidden:
                evidence = f"ACS redirects peer traffic at this bridge, above {nic.device.address}"
                yield Finding(
                    "acs-redirect", "info", port.address, evidence, "Nothing, until an accelerator is added."
                )
    translated = [
        str(place.device.address)
        for pair in pairs
        for place in (pair.accelerator, pair.nic)
        if pair.visible and place.route.iommu == "translating"
    ]
    if translated:
        yield Finding(
            "iommu-translating",
            "warning",
            "IOMMU",
            f"it translates for {', '.join(dict.fromkeys(translated))}, which slows or stops peer traffic",
            "Boot with iommu=pt, or turn the IOMMU off.",
        )


def _placement(pairs: list[Pair]) -> Iterator[Finding]:
    if hidden := [str(pair.accelerator.device.address) for pair in pairs if pair.accelerator.hidden]:
        every = len(hidden) == len(pairs)
        yield Finding(
            "topology-hidden",
            "info",
            "PCIe",
            "no switch shows above the accelerators, as in a VM that hides them, so pairs are a guess"
            if every
            else f"no switch shows above {', '.join(hidden)}, as in a VM, so the NIC for each is a guess",
            "Give the cloud's NCCL topology file as --topology-file.",
        )
    for pair in pairs:
        if pair.distance > Distance.PXB and not (pair.accelerator.hidden or pair.nic.hidden):
            yield Finding(
                "far-from-nic",
                "info",
                str(pair.accelerator.device.address),
                f"its nearest NIC, {pair.nic.device.address}, is at {pair.distance.name}",
                "By default NCCL uses GPUDirect only up to PXB. Move a card, or try NCCL_NET_GDR_LEVEL.",
            )


def judge(context: Context) -> Iterator[PathVerdict]:
    for vendor, _ in context.in_use():
        for card, pair, answer in gpudirect.answers(context, vendor):
            yield with_proof(
                context, vendor, PathVerdict(card, None if pair and pair.nearer else pair, *answer), pair
            )
