"""Findings about a node that is not what `expect` describes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from agent.decide.acceptance.expectation import compare
from agent.decide.acceptance.inventory import take_inventory, vendors_left_alone
from agent.decide.diagnosis.context import Context
from agent.decide.diagnosis.gpudirect import with_promises
from agent.state import Finding, PathVerdict


def diagnose(context: Context, paths: Sequence[PathVerdict], told: Sequence[Finding]) -> Iterator[Finding]:
    """Compares the node with `expect`, skipping cards that have a finding in `told` or are known missing."""
    vendors = with_promises(context, paths)
    left_alone = vendors_left_alone(context.profiles, context.config, context.policy)
    inventory = take_inventory(
        context.facts, vendors, context.topology, context.memory.cards, context.links, {}, left_alone
    )
    addresses = {str(device.address) for device in context.facts.devices}
    troubled = {each.device or each.subject for each in told if each.severity != "info"} & addresses
    for check in compare(context.config.expect, inventory):
        evidence = f"{check.name}: {check.measured}; expected {check.expected}"
        if check.shortfall > len(context.missing.get(check.subject, ())):
            yield Finding("expected-card-missing", "error", check.subject, evidence, check.remedy)
        elif check.result == "fail" and not check.shortfall and check.subject not in troubled:
            yield Finding("not-as-expected", "error", check.subject, evidence, check.remedy)
