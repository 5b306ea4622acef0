"""What people and installers have asked for a vendor's driver, and when the agent must not touch it."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec import Struct

from modules.verdict import Verdict, skipped, waiting
from probes.facts import VendorFacts
from probes.installers import pausing_labels
from probes.profile import Operand


class Policy(Struct, frozen=True):
    """What people have asked for."""

    disabled: frozenset[str] = frozenset()
    without_peermem: frozenset[str] = frozenset()
    force_peermem: bool = False
    parameters: Mapping[str, tuple[str, ...]] = {}
    node_labels: Mapping[str, str] = {}
    settle_seconds: float = 0.0
    opt_outs: Mapping[tuple[str, Operand], str] = {}  # (vendor, operand) -> the label that opts out
    holds: Mapping[str, str] = {}  # vendor -> why
    containerised: frozenset[str] = frozenset()  # vendors whose driver comes from a driver container


def paused(vendor: VendorFacts, policy: Policy) -> Verdict | None:
    """Returns a wait if an installer has said, by a file or a Node label, that it is replacing the driver."""
    labels = pausing_labels(vendor.profile.driver, policy.node_labels, loaded=vendor.loaded)
    for sentence in (vendor.paused, *labels.values()):
        if sentence:
            return waiting("installer-at-work", sentence)
    return None


def installer_at_work(vendor: VendorFacts, policy: Policy) -> Verdict | None:
    if verdict := paused(vendor, policy):
        return verdict
    if vendor.root and vendor.root.unready:
        return waiting(
            "installer-at-work",
            f"{vendor.root.root.installer} has not finished ({vendor.root.unready})",
            f"If it is gone for good, remove what it left, or set vendors.{vendor.name}.driverRoot to /.",
        )
    if vendor.name in policy.containerised and vendor.root is None:
        return waiting("installer-at-work", "its driver container has not started", "Look at that pod's log.")
    return None


def opted_out(vendor: str, operand: Operand, policy: Policy) -> Verdict | None:
    label = policy.opt_outs.get((vendor, "all")) or policy.opt_outs.get((vendor, operand))
    return skipped("opted-out", f"the Node has {label}=false") if label else None


def held(vendor: VendorFacts, policy: Policy) -> Verdict | None:
    why = policy.holds.get(vendor.name)
    return (
        waiting("held", f"{vendor.name} is on hold: {why}", "`accelnode status` lists the holds.")
        if why is not None
        else None
    )


def keeps_off(vendor: VendorFacts, policy: Policy) -> Verdict | None:
    """Returns a verdict if an installer, a hold or an opt-out puts someone else in charge of the driver.

    The agent then does not load the driver, and does not count its removal.
    """
    return (
        installer_at_work(vendor, policy) or held(vendor, policy) or opted_out(vendor.name, "driver", policy)
    )


def left_alone(vendor: VendorFacts, policy: Policy) -> Verdict | None:
    """Returns why the agent does not manage this vendor at all, or None if it does."""
    if vendor.name in policy.disabled:
        return skipped("disabled", f"vendors.{vendor.name}.enabled is false")
    if verdict := opted_out(vendor.name, "all", policy):
        return verdict
    # NVSwitches alone are no reason to load the driver that would also take the reserved GPUs.
    if any(device.managed and device.role != "switch" for device in vendor.devices):
        return None
    if any(device.reserved for device in vendor.devices):
        return skipped("passthrough", "its cards are reserved for virtual machines")
    if any(device.role == "vm-network" for device in vendor.devices):
        return skipped("vm-network", "its only function here is the VM's own network port")
    return skipped("no-cards", "every card is excluded, a virtual function, a switch or a display card")
