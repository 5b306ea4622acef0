"""Data Direct: a NIC's second DMA function, which shares a PCIe switch with a Grace CPU's accelerator.

Traffic must cross that switch directly in one direction and go through the CPU in the other, so ACS has to be
partly on.
"""

from __future__ import annotations

from agent.state import Finding, Severity
from probes.facts import HostFacts
from probes.pcie import Port
from probes.topology import Pair


def is_in_use(pair: Pair) -> bool:
    """Whether a driver is bound to the pair's Data Direct function. If not, traffic goes through the CPU."""
    return pair.data_direct is not None and pair.data_direct.device.function.driver is not None


def ports(pair: Pair) -> tuple[Port, ...]:
    """The shared switch's port towards the Data Direct function, then its port towards the accelerator."""
    if not is_in_use(pair) or pair.data_direct is None or pair.accelerator.stated:
        return ()
    chains = pair.data_direct.route.bridges, pair.accelerator.route.bridges
    return next((two for two in zip(*chains, strict=False) if two[0].address != two[1].address), ())


def finding(facts: HostFacts, pair: Pair) -> Finding | None:
    function = pair.data_direct
    rules = facts.profile_of(function.device).gpudirect.data_direct if function else None
    if function is None or rules is None or not is_in_use(pair):
        return None
    # A VM's bridges are emulated, so their ACS settings mean nothing.
    bridges = () if facts.platform.virtual else ports(pair)
    wanted = zip(bridges, (rules.function_port, rules.accelerator_port), strict=False)
    flaws = [
        f"ACS at {port.address} is {port.acs:07b}, not {bits}"
        for port, bits in wanted
        if port.acs is not None and not _has_bits(port.acs, bits)
    ]
    as_prescribed = bool(bridges) and not flaws and all(port.acs is not None for port in bridges)
    redirected = bool(flaws) and bridges[0].redirects_requests
    groups = {place.route.card.iommu_group for place in (function, pair.accelerator)} - {None}
    if len(groups) > 1:
        flaws.append("the two are in different IOMMU groups, for which the driver refuses DMA-BUF")
    if not flaws:
        return None
    # Different IOMMU groups may be only a warning: an older driver can be told to skip that check.
    severity: Severity = "error" if redirected or (len(groups) > 1 and not as_prescribed) else "warning"
    evidence = f"the path to its Data Direct function {function.device.address} is not set up: "
    subject = str(pair.accelerator.device.address)
    return Finding("data-direct-acs", severity, subject, evidence + "; ".join(flaws), rules.remedy)


def _has_bits(control: int, bits: str) -> bool:
    return all(bit == "x" or int(bit) == control >> place & 1 for place, bit in enumerate(reversed(bits)))
