"""Findings about peer-memory modules."""

from __future__ import annotations

from collections.abc import Iterator

from agent.decide.diagnosis.context import Context
from agent.decide.diagnosis.drivers import step_finding
from agent.state import Finding, Severity, VendorState
from modules.explain import REBUILD_WITH_PEER_API
from modules.plan import Step
from probes.facts import HostFacts, ModuleFacts, VendorFacts
from probes.gpudirect import (
    can_use_dmabuf,
    counts_on_gpudirect,
    dmabuf_suffices,
    has_builtin_client,
    has_route,
    needs_peer_memory,
    peer_route,
)
from probes.kernel import RDMA_MODULES
from probes.rdma import PEER_CLIENTS
from probes.topology import Pair


def diagnose(context: Context) -> Iterator[Finding]:
    # A pending optional module has no finding of its own, so peer memory that waits for one is reported.
    optional = [step.module for step in context.steps if step.part == "optional"]
    for vendor, state in context.in_use():
        yield from _without_route(context, vendor, state)
        step = next((s for s in context.steps if s.vendor == vendor.name and s.part == "peermem"), None)
        if step is None or step.verdict.state == "skipped":
            continue
        if (peermem := state.components.get("peermem")) and peermem.reason == "reloading":
            continue
        if (
            not needs_peer_memory(context.facts, vendor, context.topology)
            and not context.policy.force_peermem
        ):
            continue
        module = next(module for module in vendor.peer_modules if module.name == step.module)
        yield from _both_variants(vendor)
        if step.verdict.done:
            yield from _registration(context.facts, vendor, module)
        elif step.after in (None, *optional) and not step.verdict.because(
            "after-driver",
            "installer-at-work",
        ):
            yield _not_loaded(context, vendor, step, module)


def unreached(facts: HostFacts, pair: Pair) -> str:
    """Why a NIC whose driver has a route of its own does not reach the accelerator."""
    accelerator, nic = pair.cards
    own = facts.profile_of(nic).gpudirect.own_route
    value = nic.attributes.get(own.attribute) if own else None
    shown = f" ({own.attribute} is {repr(value) if value else 'empty'})" if own and value is not None else ""
    return f"{nic.vendor}'s driver does not reach {accelerator.vendor}'s memory{shown}, nor does DMA-BUF"


def _without_route(context: Context, vendor: VendorFacts, state: VendorState) -> Iterator[Finding]:
    """Reports the pairs without a GPUDirect route that loading a module would not help."""
    facts, peermem = context.facts, state.components.get("peermem")
    if not (peermem and has_route(vendor) and state.components["driver"].state == "ready"):
        return
    for pair in (each for each in context.topology.pairs if each.accelerator.device.vendor == vendor.name):
        nic = pair.nic.device
        if not (nic.rdma_devices and counts_on_gpudirect(facts, pair)):
            continue
        if peer_route(facts, vendor, nic) or can_use_dmabuf(facts, vendor, pair):
            continue
        if own := facts.profile_of(nic).gpudirect.own_route:
            known = vendor.profile.pci.vendor in own.accelerators
            yield from [
                Finding("no-gpudirect", "warning", nic.vendor, unreached(facts, pair), own.remedy)
            ] * known
        elif vendor.profile.peermem.builtin and has_builtin_client(facts, vendor) is False:
            remedy = (
                "Boot a kernel with CONFIG_PCI_P2PDMA and CONFIG_DMABUF_MOVE_NOTIFY. "
                "Or install the makers' own builds of this driver and of the NIC's."
            )
            yield Finding("no-gpudirect", "warning", vendor.name, peermem.message, remedy)


def _not_loaded(context: Context, vendor: VendorFacts, step: Step, module: ModuleFacts) -> Finding:
    severity: Severity = "warning" if dmabuf_suffices(context.facts, vendor, context.topology) else "error"
    finding = step_finding(context, step, module, severity)
    needs = module.file.needs if module.file else ()
    # A working peer-memory module depends on an RDMA module, unless the RDMA stack is built into the kernel.
    stack_is_modular = "ib_uverbs" in (context.facts.kernel.modules or ())
    if (
        finding.code == "module-not-loaded"
        and needs
        and stack_is_modular
        and not any(name.startswith(RDMA_MODULES) for name in needs)
    ):
        return Finding(
            "built-without-peer-api",
            severity,
            module.name,
            f"it depends on {', '.join(needs)} and on no RDMA module, as a build without the API does",
            REBUILD_WITH_PEER_API,
        )
    return finding


def _both_variants(vendor: VendorFacts) -> Iterator[Finding]:
    present = [module for module in vendor.peer_modules if module.installed or module.loaded]
    if len(present) > 1:
        how = "loaded" if all(module.loaded for module in present) else "installed"
        yield Finding(
            "peermem-conflict",
            "error" if how == "loaded" else "warning",
            vendor.name,
            f"{' and '.join(module.name for module in present)} are both {how}",
            f"They register under one name. Uninstall {present[-1].name}, and disable its service.",
        )


def is_unregistered(facts: HostFacts, vendor: VendorFacts) -> bool:
    """Whether the RDMA stack lists peer-memory clients, but not this vendor's. An empty list is no proof."""
    clients = vendor.profile.peermem.clients
    return bool(clients and facts.peer_clients) and set(clients).isdisjoint(facts.peer_clients)


def _registration(facts: HostFacts, vendor: VendorFacts, module: ModuleFacts) -> Iterator[Finding]:
    clients = vendor.profile.peermem.clients
    if is_unregistered(facts, vendor):
        yield Finding(
            "peermem-unregistered",
            "error",
            module.name,
            f"it is loaded, but {PEER_CLIENTS} lists only {', '.join(facts.peer_clients)}",
            f"Run `rmmod {module.name}; accelnode load {vendor.name}`, and read dmesg.",
        )
    elif clients and not facts.peer_clients:
        yield Finding(
            "peermem-marker-missing",
            "warning",
            module.name,
            f"it is loaded, but {PEER_CLIENTS}/{clients[0]} does not exist",
            "NCCL 2.22.3 and older look only there, and turn GPUDirect off. Use a newer NCCL.",
        )
