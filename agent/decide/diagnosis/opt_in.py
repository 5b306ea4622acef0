"""Findings about NICs of an opt-in vendor that seem to be there for the accelerators."""

from __future__ import annotations

from collections.abc import Iterator

from agent.decide.diagnosis.context import Context
from agent.state import Finding
from probes.other_nics import OtherNic
from probes.profile import Profile
from probes.topology import shares_a_switch

_FABRIC_GIGABITS = 100  # a port this fast is taken for a fabric port, not a server's ordinary one


def diagnose(context: Context) -> Iterator[Finding]:
    unasked = (each for each in context.profiles if each.opt_in and each.name not in context.config.vendors)
    for profile in unasked if context.facts.other_nics else ():
        nics = [
            nic.name
            for nic in context.facts.other_nics
            if _covers(profile, nic) and _would_help(context, nic)
        ]
        if nics:
            yield Finding(
                "vendor-not-enabled",
                "info",
                profile.name,
                f"{', '.join(nics)} can do RDMA beside the accelerators, and no pod is offered that",
                f"Set vendors.{profile.name}.enabled to true. False silences this.",
            )


def _covers(profile: Profile, nic: OtherNic) -> bool:
    return nic.ids[:1] == (profile.pci.vendor,) and profile.role_of(*nic.ids[1:]) == "nic"


def _would_help(context: Context, nic: OtherNic) -> bool:
    """Whether the NIC seems meant for the accelerators. Ordinary ports often have an RDMA device too."""
    topology = context.topology
    served = (
        place
        for place in topology.accelerators
        if not context.facts.profile_of(place.device).gpudirect.own_ports
    )
    only_fabric = nic.gigabits >= _FABRIC_GIGABITS and not topology.nics
    return not nic.down and any(only_fabric or shares_a_switch(place, nic) for place in served)
