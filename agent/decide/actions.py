"""What can be done to the host next. The daemon runs one of these actions at a time for each vendor."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct

from modules.modprobe import Load
from modules.plan import Step
from modules.policy import Policy, held, installer_at_work, left_alone
from modules.verify import nodes_to_repair
from probes.facts import VendorFacts
from probes.nodes import DeviceNode
from probes.vendors.reader import NodeOwner


class RepairNodes(Struct, frozen=True):
    vendor: str
    nodes: tuple[DeviceNode, ...]
    owner: NodeOwner


class CheckFirmware(Struct, frozen=True):
    vendor: str
    facts: VendorFacts


class Unload(Struct, frozen=True):
    vendor: str
    module: str


Action = Load | RepairNodes | CheckFirmware | Unload


def possible_actions(vendor: VendorFacts, steps: Sequence[Step], policy: Policy) -> list[Action]:
    """The vendor's possible actions, most urgent first. Each loads at most one module, on fresh facts."""
    for step in steps:
        if step.blocked_by and step.verdict.state == "waiting":
            return [Unload(vendor.name, step.blocked_by)]
    if left_alone(vendor, policy) or installer_at_work(vendor, policy) or held(vendor, policy):
        return []
    due = [step for step in steps if step.load and not step.after]
    actions: list[Action] = [step.load for step in due if step.load and step.part == "driver"]
    if all(step.verdict.state == "ready" for step in steps if step.part == "driver"):
        if (nodes := nodes_to_repair(vendor)) and vendor.driver.node_owner:
            actions.append(RepairNodes(vendor.name, nodes, vendor.driver.node_owner))
        actions += [step.load for step in due if step.load and step.part != "driver"]
        if vendor.has_firmware_tool:
            actions.append(CheckFirmware(vendor.name, vendor))
    return actions
