"""Which cards `accelnode check` may test now, and which are withheld from pods until they are tested."""

from __future__ import annotations

from collections.abc import Collection

from agent.configuration.schema import Config
from agent.decide.claims import is_of
from agent.decide.holders import given_out
from agent.decide.offers import resource_of
from agent.decide.partitions import partitions_of
from agent.persistence.memory import Card, Memory
from agent.state import KubeletFacts, NodeState, VendorState
from modules.policy import Policy, keeps_off, left_alone
from probes.facts import HostFacts, VendorFacts


def used_by_pods(
    vendor: VendorFacts, state: VendorState, config: Config, memory: Memory, kubelet: KubeletFacts | None
) -> set[str]:
    resource = resource_of(vendor.profile, config)
    names = [*(resource.aliases if resource else ()), *(offer.resource for offer in state.offers)]
    claimed = {name for claim in memory.claims.values() if not claim.observes for name in claim.devices}
    addresses = (str(card.address) for card in vendor.cards)
    return {
        *given_out(vendor.cards, names, kubelet.holdings if kubelet else (), memory.cards),
        *(address for address in addresses if any(is_of(name, vendor.name, address) for name in claimed)),
    }


def reasons_to_skip(
    state: NodeState, config: Config, memory: Memory, kubelet: KubeletFacts | None
) -> dict[str, str]:
    """Why each accelerator or NIC must not be tested now, by address. Host processes are not considered."""
    reasons = {}
    for vendor, verdicts in zip(state.facts.vendors, state.vendors, strict=False):
        whole = left_alone(vendor, state.policy) or keeps_off(vendor, state.policy)
        used = used_by_pods(vendor, verdicts, config, memory, kubelet)
        for each in (each for each in verdicts.devices if each.device.role in ("accelerator", "nic")):
            card, address = each.device, str(each.device.address)
            pods = ", ".join(sorted({"/".join(owner[:2]) for owner in each.owners}))
            causes = (
                (whole, whole and whole.message),
                (not card.managed, each.verdict.message),
                (memory.reload and memory.reload.step != "turn", "a driver is being reloaded"),
                (each.verdict.reason == "repartitioning", "it is waiting for its MIG layout"),
                (not (vendor.loaded and card.function.driver), "its driver is not loaded"),
                (address in state.facts.silent_cards, "it does not answer"),
                (
                    kubelet and kubelet.socket in kubelet.errors,
                    "the kubelet does not say whether a pod has it",
                ),
                (pods or address in used, f"it is given to {pods or 'a pod'}"),
                (partitions_of(card, state.cards.get(address, Card(""))) is not None, "it is partitioned"),
                (card.virtual, card.virtual),
                (len(card.units) > 1, "it has several chips or partitions"),
            )
            if cause := next((why for holds, why in causes if holds), None):
                reasons[address] = cause
    return reasons


def due_vendors(facts: HostFacts, config: Config, policy: Policy, memory: Memory) -> tuple[str, ...]:
    """The vendors whose loaded driver version has not had its automatic check in this boot."""
    if memory.reload and memory.reload.stranded:  # it may never end, so it must not withhold other cards
        return ()
    return tuple(
        vendor.name
        for vendor in facts.vendors
        if config.check.automatic and facts.live and vendor.profile.check.api
        if vendor.loaded and not (left_alone(vendor, policy) or keeps_off(vendor, policy))
        if memory.boot.checked.get(vendor.name) != (vendor.driver.version or "")
    )


def with_reload_noted(facts: HostFacts, memory: Memory) -> Memory:
    """Makes the automatic check due again after a reload, even one that brings the same driver version."""
    reload = memory.reload
    if not (reload and reload.between("unload", "verify") and memory.boot.checked):
        return memory
    for_all = any(vendor.name == reload.vendor for vendor in facts.rdma_vendors)
    kept = {name: each for name, each in memory.boot.checked.items() if not for_all and name != reload.vendor}
    return memory.with_boot(checked=kept)


def wanted_for_test(facts: HostFacts, under_test: Collection[str], due: Collection[str]) -> frozenset[str]:
    """The addresses to withhold from pods. A card that is due is included, or a pod could take it first."""
    waiting = (str(card.address) for vendor in facts.vendors if vendor.name in due for card in vendor.cards)
    return frozenset((*under_test, *waiting))
