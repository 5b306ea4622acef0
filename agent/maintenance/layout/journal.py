"""Pure functions that update the agent's memory of MIG layouts, after an assessment or a step.

The first step, stored as "turn", waits for a Lease. `takes_turn` means that the change needs a Lease.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

from msgspec.structs import replace

from agent.configuration.schema import ReloadOptions
from agent.decide.layouts import bindings_of
from agent.maintenance.assess import Subject, countermanded
from agent.maintenance.layout.assess import Assessment, vendor_module
from agent.persistence.memory import LAYOUT_STEPS, KeptLayout, LayoutChange, LayoutStatus, Memory
from modules.policy import installer_at_work
from modules.verdict import Verdict, failed, ready, skipped
from probes.layouts import Answer


def obstacle(subject: Subject, name: str | None, *, dry_run: bool) -> str | None:
    """Returns why `accelnode mig` may not read the cards or request the layout `name` now, or None."""
    vendor, asked, memory = subject.vendor, subject.verdicts.layout, subject.memory
    if change := memory.boot.relayout:
        return f"the change to {change.name} is under way, at {change.step}"
    if memory.reload and memory.reload.step != "turn":
        return f"a reload of {memory.reload.vendor} is under way, at {memory.reload.step}"
    installer = installer_at_work(vendor, subject.state.policy)
    if reason := countermanded(subject) or (installer and installer.message):
        return reason
    if not vendor.loaded:
        return f"{vendor.name}'s driver is not loaded"
    if name is None or dry_run:
        return None
    if not subject.config.vendor(vendor.name).mig_layouts.enabled:
        return f"the agent changes no layout until vendors.{vendor.name}.migLayouts.enabled is true"
    if asked and asked.by == "label" and asked.name != name:
        return f"the Node's label {vendor_module(vendor.name).LABEL}={asked.name} wins over a command"
    verdict = subject.verdicts.components.get("mig")
    return verdict.message if verdict and verdict.reason == "mig-manager" and not asked else None


def commanded(memory: Memory, subject: Subject, name: str) -> Memory:
    """Records the layout that a command asked for, unless a label chose it. Lets a failed change retry."""
    vendor, asked = subject.vendor.name, subject.verdicts.layout
    memory = memory.with_layout_status(vendor, attempted={})
    return memory if asked and asked.by == "label" else memory.with_kept_layout(vendor, commanded=name)


def record(
    subject: Subject,
    found: Assessment,
    options: ReloadOptions,
    services: tuple[str, ...],
    memory: Memory,
    *,
    takes_turn: bool,
    has_lease: bool = False,
) -> Memory:
    """Records an assessment.

    Offers the cards that need no change, and opens a journal for the others if there is no objection.
    """
    vendor, name, reload = subject.vendor.name, found.plan.layout or "", memory.reload
    before, kept = memory.boot.layouts.get(vendor, LayoutStatus()), memory.layouts.get(vendor, KeptLayout())
    memory = memory.with_boot(relayout=None).with_kept_layout(vendor, answers=found.manager is None)
    if failure := _earlier_failure(before, found):
        return memory.with_layout_status(vendor, name=name, verdict=failure, failure=failure)

    changing = {address: found.wanted[address] for address in found.changing}
    bindings = bindings_of(subject.vendor)
    settled = {at: each for at, each in bindings.items() if at not in changing and at not in found.unread}
    holding = {address: each for address, each in found.wanted.items() if address not in changing}
    memory = memory.with_layout_status(vendor, released=before.released | settled)
    memory = memory.with_kept_layout(vendor, held=kept.held | holding)
    if found.plan.objections:
        return memory.with_layout_status(vendor, name=name, verdict=_verdict(name, found))
    memory = memory.with_layout_status(vendor, name=name, verdict=None, attempted={}, failure=None)
    if not changing:
        return memory.with_layout_status(vendor, verdict=_verdict(name, found))

    in_service = tuple(at for at in changing if before.released.get(at, -1) == bindings[at])
    # A reload at `verify` is waiting for the cards that it reset. Its Lease and cordon cover this change.
    is_awaited = reload is not None and reload.step == "verify" and not in_service
    if reload and not is_awaited and (found.disturbs or reload.between("withdraw", "start")):
        return memory  # the layout is assessed again at the reload's next step
    takes_turn &= reload is None
    choices = ReloadOptions(**{key: getattr(options, key) for key in ReloadOptions.__struct_fields__})
    change = LayoutChange(
        *(vendor, name, changing, choices),
        step="turn" if takes_turn and not has_lease else "cordon",
        disturbs=found.disturbs,
        takes_turn=takes_turn,
        services=services,
        releases=in_service,
    )
    if takes_turn and kept.lease is None:
        memory = memory.with_kept_layout(vendor, lease="taken")
    return write(change, memory)


def _earlier_failure(status: LayoutStatus, found: Assessment) -> Verdict | None:
    """Returns the failure of an earlier attempt at the same change, if there was one.

    Such a change is retried only on request, because it would evict pods again.
    """
    attempted, name = status.attempted, found.plan.layout or ""
    if not attempted or any(found.wanted.get(address) != each for address, each in attempted.items()):
        return None
    if not attempted.keys() >= set(found.changing):
        return None
    did_not_last = (
        _failure(name, f"{', '.join(found.changing)} did not keep the layout") if found.changing else None
    )
    return status.failure or did_not_last


def _verdict(name: str, found: Assessment) -> Verdict:
    if found.manager:
        return skipped("mig-manager", found.manager)
    if found.plan.objections:
        remedy = "Ask for another layout." if found.impossible else "The agent tries again each minute."
        return failed("mig-refused", f"{name} is refused: {'; '.join(found.plan.objections)}", remedy)
    if found.unread:
        causes = "; ".join(f"{address}: {why}" for address, why in found.unread.items())
        return failed("mig-unchecked", f"{name} could not be checked on {causes}", "Read dmesg.")
    return ready("mig-applied", f"the layout {name} is in place")


def _failure(name: str, cause: str) -> Verdict:
    remedy = f"Fix that and run `accelnode mig {name}`, or ask for another layout."
    return failed("mig-failed", f"the change to {name} failed: {cause}", remedy)


def write(change: LayoutChange, memory: Memory) -> Memory:
    """Stores `change` as the journal. From it the loop withdraws or offers cards, and closes the library."""
    vendor, status = change.vendor, memory.boot.layouts.get(change.vendor, LayoutStatus())
    released = dict(status.released)
    if change.between("cordon", "verify"):
        released = {address: each for address, each in released.items() if address not in change.cards}
    memory = memory.with_boot(relayout=change).with_layout_status(vendor, released=released)
    if change.step == "apply":
        memory = _forget_partitions(memory, change.cards).with_layout_status(vendor, attempted=change.cards)
        memory = memory.with_kept_layout(vendor, held=memory.layouts[vendor].held | change.cards)
    return memory


def _forget_partitions(memory: Memory, addresses: Collection[str]) -> Memory:
    """Forgets the cards' instances. The kernel reuses their names, and a new one must not get an old UUID."""
    cards = {
        address: replace(card, traits={k: v for k, v in card.traits.items() if k != "partitions"})
        for address, card in memory.cards.items()
        if address in addresses
    }
    return replace(memory, cards=memory.cards | cards)


def ahead(change: LayoutChange) -> LayoutChange:
    return replace(change, step=LAYOUT_STEPS[LAYOUT_STEPS.index(change.step) + 1], progress="")


def applied(change: LayoutChange, left: Mapping[str, Answer], message: str) -> LayoutChange:
    """Moves past the `apply` step. The cards in `left` did not get their layout, and stay withdrawn."""
    failure = _failure(change.name, message) if left else None
    if left and all(each.trouble == "needs-reboot" for each in left.values()):
        remedy = f"Reboot, and the agent finishes it. Or reset the GPU and run `accelnode mig {change.name}`."
        failure = failed("mig-reboot-required", f"{change.name} needs a reboot: {message}", remedy)
    releases = tuple(address for address in change.cards if address not in left)
    return replace(ahead(change), applied=True, releases=releases, failure=failure)


def backed_out(change: LayoutChange, cause: str | None) -> LayoutChange:
    """Backs out after a failure, or after a cancellation if `cause` is None.

    Cards that were not touched go back into service.
    """
    failure = change.failure or (_failure(change.name, f"{change.step}: {cause}") if cause else None)
    if change.step == "turn":
        return replace(change, step="finish", progress="", failure=failure)
    if change.between("cordon", "stop"):
        return replace(change, step="start", progress="", failure=failure)
    unverified = change.step in ("apply", "verify")
    return replace(ahead(change), failure=failure, releases=() if unverified else change.releases)


def finish(memory: Memory) -> Memory:
    """Closes the journal. Unless the change failed, the next assessment says whether the layout holds."""
    if (change := memory.boot.relayout) is None:
        return memory
    memory = memory.with_boot(relayout=None)
    if change.failure is None:
        return memory.with_layout_status(change.vendor, name="", verdict=None, failure=None)
    return memory.with_layout_status(
        change.vendor,
        name=change.name,
        verdict=change.failure,
        failure=change.failure,
        attempted=change.cards,
    )


class LeaseDuty(NamedTuple):
    vendor: str
    action: Literal["renew", "mark", "give-up"]
    failure: str | None = None
    was_marked: bool = False


def lease_duty(memory: Memory) -> LeaseDuty | None:
    """Returns what to do with the Lease now, if anything.

    After a failure the node keeps the Lease, which stops the rollout, until a layout holds or none is
    requested.
    """
    change = memory.boot.relayout
    for vendor, kept in memory.layouts.items():
        status = memory.boot.layouts.get(vendor)
        if kept.lease is None or (memory.reload and memory.reload.takes_turn):
            continue
        if change:
            return LeaseDuty(vendor, "renew") if change.takes_turn and change.step != "turn" else None
        if kept.lease == "taken":
            failure = status and status.failure
            return LeaseDuty(vendor, "mark", failure.message) if failure else LeaseDuty(vendor, "give-up")
        if status is None or (status.verdict and status.verdict.done):
            return LeaseDuty(vendor, "give-up", was_marked=True)
    return None


def lease_settled(duty: LeaseDuty, memory: Memory) -> Memory:
    if lease_duty(memory) != duty:
        return memory
    return memory.with_kept_layout(duty.vendor, lease="marked" if duty.action == "mark" else None)
