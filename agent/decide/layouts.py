"""Which MIG layout is requested, and which cards are withheld from pods until it is applied."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec.structs import replace

from agent.configuration.schema import Config
from agent.persistence.memory import KeptLayout, LayoutStatus, Memory, NodeChoice
from agent.state import AskedLayout, Component, VendorState
from modules.policy import Policy, keeps_off
from modules.reasons import Reason
from modules.verdict import Verdict, skipped, waiting
from probes.facts import Device, HostFacts, VendorFacts
from probes.installers import is_repartitioning
from probes.vendors import module_of

REPARTITIONING: Reason = "repartitioning"
_STATES = {"waiting": "pending", "ready": "success", "failed": "failed"}


def partitionable(vendor: VendorFacts) -> list[Device]:
    cards = (card for card in vendor.cards if card.role == "accelerator")
    return [card for card in cards if card.function.driver and not card.identity.refusal]


def bindings_of(vendor: VendorFacts) -> dict[str, int | None]:
    return {str(card.address): card.function.binding for card in partitionable(vendor)}


def awaits_layout(state: VendorState) -> bool:
    """Whether any card is withheld from pods until its layout is applied."""
    return any(each.verdict.reason == REPARTITIONING for each in state.devices)


def withheld(vendor: VendorFacts, memory: Memory) -> set[str]:
    """The cards that have not been compared with the layout since the driver last bound to them.

    A newly bound card has no MIG instances.
    """
    status = memory.boot.layouts.get(vendor.name)
    if status is None:
        return set()
    bindings = bindings_of(vendor)
    # None matches any binding, since a snapshot records none.
    return {
        address for address, now in bindings.items() if status.released.get(address, -1) not in (None, now)
    }


def asked_layout(vendor: str, config: Config, choice: NodeChoice, memory: Memory) -> AskedLayout | None:
    wanted = config.vendor(vendor).mig_layouts
    if not (wanted.enabled and choice.known) or vendor in choice.managed_layouts:
        return None
    kept = memory.layouts.get(vendor, KeptLayout())
    if label := choice.layouts.get(vendor):
        return AskedLayout(label, "label", kept.answers)
    if kept.commanded:
        return AskedLayout(kept.commanded, "command", kept.answers)
    return AskedLayout(wanted.default, "config", kept.answers) if wanted.default else None


def note_layouts(
    facts: HostFacts, config: Config, choice: NodeChoice, policy: Policy, memory: Memory
) -> Memory:
    """Releases cards to pods if no layout is requested for them, or if a layout change has finished."""
    change, statuses = memory.boot.relayout, {}
    for vendor in facts.vendors:
        name, bindings = vendor.name, bindings_of(vendor)
        own = change if change and change.vendor == name else None
        if not (config.vendor(name).mig_layouts.enabled or own):
            continue
        # Turning layouts on under running pods withdraws nothing.
        driver = memory.boot.reported.get(f"{name}.driver")
        status = memory.boot.layouts.get(
            name, LayoutStatus(released=bindings if driver and driver.done else {})
        )
        if own and own.between("uncordon", "finish"):
            done = {address: bindings[address] for address in own.releases if address in bindings}
            status = replace(status, released=status.released | done)
        elif not own and choice.known and not asked_layout(name, config, choice, memory):
            status = LayoutStatus(verdict=_unasked(name, choice), released=bindings)
            memory = memory.with_kept_layout(name, held={}) if name in memory.layouts else memory
        elif not (own or vendor.loaded):  # loading the driver resets the cards, so a failed layout may work
            status = LayoutStatus(released=status.released)
        # Forget unbound cards: on an old kernel, a card's next binding can look like its last.
        statuses[name] = replace(status, released={a: b for a, b in status.released.items() if a in bindings})
    if facts.bus_readable and statuses != memory.boot.layouts:
        memory = memory.with_boot(layouts=statuses)
    for vendor in facts.vendors:
        if is_repartitioning(vendor.profile.driver, policy.node_labels):
            memory = _without_devices(memory, vendor)
    return memory


def _unasked(vendor: str, choice: NodeChoice) -> Verdict:
    if vendor in choice.managed_layouts and (layouts := module_of(vendor, "mig_config")):
        message = f"layouts are left to {layouts.MANAGER}: the Node has the label {layouts.MANAGER_LABEL}"
        return skipped("mig-manager", message)
    return skipped("no-layout", "no layout is asked for, so the GPUs stay as they are")


def _without_devices(memory: Memory, vendor: VendorFacts) -> Memory:
    """Forgets the MIG devices while another program repartitions, until the library reports them again."""
    cards = {
        address: replace(card, traits=card.traits | {"partitions": ""})
        for address, card in memory.cards.items()
        if card.vendor == vendor.name and card.traits.get("partitions")
    }
    return replace(memory, cards=memory.cards | cards)


def can_check(vendor: VendorFacts, state: VendorState, facts: HostFacts, policy: Policy) -> bool:
    """Whether the layout can be compared now. `state` is the result of verifying the driver."""
    is_up = state.readable and state.components["driver"].state != "waiting"
    return facts.live and is_up and not keeps_off(vendor, policy) and bool(partitionable(vendor))


def judge_layout(
    vendor: VendorFacts, state: VendorState, asked: AskedLayout | None, memory: Memory
) -> VendorState:
    """Adds the `mig` component, and withdraws the cards that wait for their layout."""
    status, change = memory.boot.layouts.get(vendor.name), memory.boot.relayout
    if status is None or state.components["driver"].state == "skipped":
        return state
    change, cards = change if change and change.vendor == vendor.name else None, withheld(vendor, memory)
    name = change.name if change else asked.name if asked else None
    if change:
        verdict = waiting(REPARTITIONING, f"{name}: {change.step}: {change.progress}".removesuffix(": "))
    elif status.verdict and status.name == (name or "") and not (cards and status.verdict.done):
        verdict = status.verdict
        if verdict.state == "ready" and (missing := _missing_nodes(vendor)):
            verdict = waiting(REPARTITIONING, f"{name} is applied, but {missing[0]} is missing")
    elif asked and not asked.can_check:
        verdict = waiting(REPARTITIONING, f"{name} is checked once the driver is ready, and not on hold")
    elif asked and memory.reload:
        verdict = waiting(REPARTITIONING, f"{name} is checked after the reload")
    else:
        verdict = waiting(REPARTITIONING, f"checking {name}" if name else "the Node has not been read yet")
    until = f"the layout {name} is in place" if name else "it is known which layout is asked for"
    devices = tuple(
        replace(each, verdict=waiting(REPARTITIONING, f"{each.device.address} is not offered until {until}"))
        if each.verdict.state == "ready" and str(each.device.address) in cards
        else each
        for each in state.devices
    )
    components: dict[Component, Verdict] = {**state.components, "mig": verdict}
    closed = change is not None and change.between("stop", "apply")
    if closed and state.readable and "metrics" in components:
        components["metrics"] = waiting(REPARTITIONING, "its library is closed while the layout changes")
    readable = state.readable and not closed
    return replace(state, devices=devices, components=components, readable=readable, layout=asked)


def _missing_nodes(vendor: VendorFacts) -> list[str]:
    nodes = (node for card in vendor.cards for some in card.partitions.values() for node in some)
    return [node.path for node in nodes if not node.usable]


def explain_offers(state: VendorState) -> VendorState:
    """Rewords `no-devices` verdicts to name the pending layout as the cause."""
    layout = state.components.get("mig")
    if layout is None or not awaits_layout(state):
        return state

    def explained(verdict: Verdict) -> Verdict:
        cause = waiting(REPARTITIONING, f"waiting for the layout: {layout.message}")
        return cause if verdict.reason == "no-devices" else verdict

    components: dict[Component, Verdict] = dict(state.components)
    if plugin := components.get("device-plugin"):
        components["device-plugin"] = explained(plugin)
    resources = {name: explained(verdict) for name, verdict in state.resources.items()}
    return replace(state, components=components, resources=resources)


def state_labels(vendors: Iterable[VendorState], config: Config) -> dict[str, str | None]:
    """The layout's state, in the label and values of the vendor's MIG manager. None: not ours to write."""
    return {
        layouts.STATE_LABEL: _STATES.get(vendor.components["mig"].state)
        if vendor.layout and vendor.layout.answers
        else None
        for vendor in vendors
        if vendor.name in config.vendors and (layouts := module_of(vendor.name, "mig_config"))
    }
