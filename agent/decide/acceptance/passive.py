"""The health rules as rows of `accelnode check`: whatever keeps a node from being `ok` is a failure."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from agent.configuration.expect import Expect
from agent.configuration.schema import Config
from agent.decide.acceptance import expectation, results
from agent.decide.acceptance.inventory import Inventory, inventory_of
from agent.decide.node_health import effect_of
from agent.persistence.memory import Check
from agent.state import DeviceState, NodeState, VendorState
from probes.document import Section
from probes.profile import Profile
from probes.text import timestamp


class Passive(Section, frozen=True):
    """The agent's answer to `check --passive`.

    The command does the comparison with `expect`, since it may have been given a different one.
    """

    inventory: Inventory
    expect: Expect
    health: tuple[Check, ...]
    stored: tuple[Check, ...]  # the failures of earlier tests


def passive_of(state: NodeState, profiles: Sequence[Profile], config: Config) -> Passive:
    stored = (
        replace(check, evidence=f"at {timestamp(each.time_of(check))}: {check.evidence}")
        for each, check in results.failures(state.diagnosis.exercised)
    )
    return Passive(inventory_of(state, profiles, config), config.expect, (*_health(state),), (*stored,))


def _health(state: NodeState) -> Iterator[Check]:
    unhealthy = [each for each in state.findings if effect_of(each, state.diagnosis) != "ok"]
    unhealthy = [each for each in unhealthy if each.code not in (*expectation.CODES, *results.CODES)]
    for each in unhealthy:
        name = each.fault or each.code
        yield Check(name, each.subject, "fail", each.headline, f"no {name}", each.evidence, each.remedy)
    told, troubled = {each.code for each in unhealthy}, {each.device for each in unhealthy}
    if not state.facts.bus_readable:
        yield Check("health", "host", "unknown", evidence=state.condition.message)
    for vendor in state.vendors:
        yield from _components(vendor, told)
        for device in vendor.devices:
            if device.device.managed and str(device.device.address) not in troubled:
                yield _card(vendor, device)


def _components(vendor: VendorState, told: set[str]) -> Iterator[Check]:
    for name in ("driver", "peermem", "fabric"):
        part = vendor.components.get(name)
        if part is None or part.reason in told:
            continue
        if part.state == "ready":
            yield Check(name, vendor.name, "pass", "ready", "ready", part.message)
        elif part.state == "failed" and name != "peermem":  # DMA-BUF may replace peer memory
            yield Check(name, vendor.name, "fail", part.reason, "ready", part.message, part.remedy)
        else:
            yield Check(name, vendor.name, "skipped" if part.done else "unknown", evidence=part.message)


def _card(vendor: VendorState, state: DeviceState) -> Check:
    address = str(state.device.address)
    if state.verdict.state == "skipped":
        return Check("health", address, "skipped", evidence=state.verdict.message)
    if state.verdict.state != "ready":
        return Check("health", address, "unknown", evidence=state.verdict.message)
    if not state.healthy:
        why = vendor.components.get("metrics") or vendor.components["health"]
        return Check("health", address, "unknown", evidence=why.message)
    return Check("health", address, "pass", "no fault", "no fault")
