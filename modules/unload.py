"""Take a driver out of the kernel, which happens only when a person has asked for that."""

from __future__ import annotations

from collections.abc import Iterable
from graphlib import TopologicalSorter

from modules.command import Completed, find_program, run
from probes.facts import VendorFacts
from probes.kernel import Kernel
from probes.root import HostRoot


def removal_order(vendor: VendorFacts, kernel: Kernel, vendors: Iterable[VendorFacts] = ()) -> list[str]:
    """Returns the driver's loaded modules and the modules that use them, users first.

    Modules that the other `vendors` need are left out.
    """
    loaded, kept = kernel.modules or {}, in_use_by_others(vendor, kernel, vendors)
    pending = [name for module in vendor.all_modules for name in module.names]
    if vendor.profile.provides_rdma:  # OFED replaces the RDMA core too
        pending += sorted(vendor.rdma_core)
    users: dict[str, tuple[str, ...]] = {}
    while pending:
        if (name := pending.pop()) in loaded and name not in users and name not in kept:
            users[name] = loaded[name].users
            pending += users[name]
    return [name for name in TopologicalSorter(users).static_order() if name in users]


def in_use_by_others(vendor: VendorFacts, kernel: Kernel, vendors: Iterable[VendorFacts]) -> set[str]:
    """Returns the modules that a NIC vendor's reload must keep: other working drivers and all they need."""
    loaded = kernel.modules or {}
    others = [each for each in vendors if vendor.profile.provides_rdma and each.name != vendor.name]
    # Skip a vendor with no RDMA device, as when its module is blacklisted: it has only shared modules loaded.
    working = (each for each in others if any(card.rdma_devices for card in each.cards))
    own = (module for each in working for module in (*each.modules, *each.optional_modules))
    kept = {name for module in own for name in module.names if name in loaded}
    while more := {name for name, each in loaded.items() if not kept.isdisjoint(each.users)} - kept:
        kept |= more
    return kept


async def remove_module(host: HostRoot, name: str, deadline: float) -> Completed:
    # Not `modprobe -r`: it also removes unused dependencies, such as another vendor's RDMA stack.
    return await run(host, [find_program(host, "rmmod") or "rmmod", "--", name], deadline)
