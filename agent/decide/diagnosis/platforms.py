"""Which rule for ACS and the IOMMU holds for a pair. The advice for one platform breaks another."""

from __future__ import annotations

from typing import Literal

from probes.facts import HostFacts
from probes.topology import Distance, Pair

Rule = Literal[
    "x86",  # ACS must not redirect, and the IOMMU should not translate
    "ats",  # the NIC translates addresses itself, so ACS and the IOMMU stay on
    "coherent",  # the accelerator has a link of its own to the CPU, and ACS and the IOMMU stay on
    "hypervisor",  # ACS and the IOMMU are on in a VM, and the hypervisor decides their effect
    "unknown",
]


def rule_of(facts: HostFacts, pair: Pair) -> Rule:
    card = pair.accelerator.device
    if any(map(card.fits, facts.profile_of(card).gpudirect.coherent)):
        return "coherent"
    if facts.platform.architecture != "x86":
        return "unknown"
    ats, bridges = pair.nic.route.card.ats, [port for port in pair.path if pair.visible and port.redirects]
    if not facts.platform.virtual:
        return "ats" if ats and any(port.passes_translated for port in bridges) else "x86"
    iommus = {pair.accelerator.route.iommu, pair.nic.route.iommu}
    # A guest with neither an IOMMU nor ATS has no reason to redirect at a switch.
    on_purpose = "passthrough" in iommus or ats is not None or pair.distance > Distance.PXB
    if "translating" in iommus or (bridges and on_purpose):
        return "ats" if ats else "hypervisor"
    return "x86"
