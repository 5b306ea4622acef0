"""Findings about RDMA ports that are down."""

from __future__ import annotations

from collections.abc import Iterator

from agent.decide.diagnosis.context import Context
from agent.decide.diagnosis.paths import pairs_in_use
from agent.state import Finding, Severity
from probes.topology import Place


def diagnose(context: Context) -> Iterator[Finding]:
    vendors = {vendor.name for vendor, _ in context.in_use()}
    paired = {pair.nic.device.address for pair in pairs_in_use(context)}
    for nic in context.topology.nics:
        if nic.device.vendor in vendors:
            yield from _ports(context, nic, needed=nic.down and nic.device.address in paired)


def _ports(context: Context, nic: Place, *, needed: bool) -> Iterator[Finding]:
    address = str(nic.device.address)
    for port in nic.device.ports:
        key = f"{address}/{port.number}"
        # A port that never worked, and that no accelerator depends on, is simply unused.
        if port.up is not False or not (needed or key in context.memory.boot.ports):
            continue
        severity: Severity = (
            "info" if not context.is_cabled(nic.device, port) else "error" if needed else "warning"
        )
        cause = "Start a subnet manager" if port.state == "INIT" else "Check its cable and `ip link`"
        physical = f" ({port.physical_state})" if port.physical_state else ""
        yield Finding(
            "rdma-port-down",
            severity,
            port.name,
            f"this port of {address} is {port.state}{physical}",
            f"{cause}. If it is meant to be unused, list it in vendors.{nic.device.vendor}.exclude.",
            address,
        )
