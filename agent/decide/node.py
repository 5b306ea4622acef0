"""`decide`, which combines this package's rules into the node state, the new memory and the actions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from agent.configuration.schema import Config
from agent.decide import layouts
from agent.decide.acceptance import idle, results
from agent.decide.actions import Action, possible_actions
from agent.decide.announce import announce
from agent.decide.cards import await_identity, forget_unmatched, remember_cards
from agent.decide.claims import claim_spec, with_verdicts
from agent.decide.components import judge_metrics, judge_reload, judge_vendor, no_readings, summarise
from agent.decide.delivery import Delivery, cdi_spec
from agent.decide.diagnosis import diagnose_node
from agent.decide.diagnosis.context import Context
from agent.decide.diagnosis.gpudirect import with_promises
from agent.decide.exclusions import with_exclusions
from agent.decide.grace import Grace, changes
from agent.decide.health import Health, missing_cards, summary, with_lost_ports
from agent.decide.intents import policy_of, shown_holds, take_requests
from agent.decide.labels import disproved_labels, flags_at_shutdown, lowered_flags, wait_flags, wanted_labels
from agent.decide.minors import with_minors
from agent.decide.node_health import judge_node
from agent.decide.other_plugins import OtherPlugins
from agent.decide.packages import forget_vendors, retired_vendors, with_reader_failure
from agent.decide.repair import judge_repair
from agent.decide.roles import vendors_away, with_roles
from agent.decide.serving import Serving
from agent.decide.silence import (
    is_current,
    is_unread,
    judge_silence,
    unidentified_cards,
    with_unread_labels,
)
from agent.fleet.keys import HEALTH, NODE_GROUP
from agent.persistence.memory import Memory, NodeChoice
from agent.state import OWN_FAMILY, Change, KubeletFacts, LogBatch, NodeState, Sample, ShownHold, VendorState
from modules.history import note_modules
from modules.plan import Step, plan
from modules.policy import Policy, held, installer_at_work, keeps_off, opted_out
from modules.verdict import Verdict, skipped
from modules.verify import verify_library
from probes.facts import HostFacts, VendorFacts
from probes.nccl_topology import StatedPlace
from probes.pci import PciAddress
from probes.profile import Profile
from probes.topology import work_out
from probes.vendors.profiles import Note

_DISPENSABLE = (".peermem", ".metrics", ".container-toolkit", ".reload", ".mig")  # a pod can run without them


class Situation(Struct, frozen=True):
    facts: HostFacts
    config: Config
    now: float
    kubelet: KubeletFacts | None = None  # None: no kubelet is served
    # Resource -> since when its other plugin has been gone. Not stored, so only observed absence counts.
    rivals_gone: Mapping[str, float] = {}
    force_peermem: bool = False
    samples: Mapping[str, Sample] | None = None  # None: nothing is being sampled
    log: LogBatch | None = None
    stated_places: Mapping[PciAddress, StatedPlace] = {}
    wall: float = 0.0  # Unix time
    cdi_directory: str | None = None  # as the host names it; None while specs cannot be written
    toolkit: Verdict | None = None  # None: the runtime's configuration is not ours to edit
    dra: Verdict | None = None  # what is wrong with publishing slices or with serving claims
    profiles: Sequence[Profile] = ()  # of absent vendors too
    shutting_down: bool = False  # the host, and not only the agent
    choice: NodeChoice = NodeChoice()
    under_test: frozenset[str] = frozenset()  # addresses of the cards that a running check has asked for
    vendor_notes: Sequence[Note] = ()
    exporter_failures: Mapping[str, str] = {}  # by vendor


class Decision(Struct, frozen=True):
    state: NodeState
    memory: Memory
    actions: Mapping[str, Sequence[Action]]
    changes: tuple[Change, ...]
    # The `Situation.rivals_gone` of the next decision.
    rivals_gone: Mapping[str, float]
    wake_at: float | None  # when the same facts would give another decision


def decide(situation: Situation, memory: Memory) -> Decision:
    facts, config, now, kubelet = situation.facts, situation.config, situation.now, situation.kubelet
    memory = memory.in_boot(facts.kernel.boot_id)
    retired = retired_vendors(memory, situation.profiles, config) - {vendor.name for vendor in facts.vendors}
    memory = forget_vendors(memory, retired, situation.profiles)
    facts = with_exclusions(with_roles(facts, config, memory), config, memory, situation.samples or {})
    facts = with_minors(facts, config, memory, situation.samples or {})
    memory = forget_unmatched(memory, facts, config, situation.profiles)
    situation = replace(situation, facts=facts)
    policy = replace(policy_of(facts, config, memory, situation.wall), force_peermem=situation.force_peermem)
    memory = idle.with_reload_noted(facts, take_requests(facts, config, policy, memory))
    memory = layouts.note_layouts(facts, config, situation.choice, policy, memory)

    excused = {vendor.name for vendor in facts.vendors if keeps_off(vendor, policy)}
    current = replace(facts, vendors=tuple(vendor for vendor in facts.vendors if is_current(facts, vendor)))
    at_work = any(installer_at_work(each, policy) or held(each, policy) for each in facts.rdma_vendors)
    history = note_modules(memory.boot.modules, current, excused, now, on_rdma_core=at_work)
    memory = memory.with_boot(modules=history)
    topology = work_out(facts, situation.stated_places)
    steps = plan(facts, policy, memory.boot.modules, now, topology)
    verified = [_verify(situation, memory, policy, vendor, steps) for vendor in facts.vendors]

    unsampled = {v.name for v in facts.vendors if no_readings(v.name, config, policy)} - policy.holds.keys()
    health = Health(facts, config, situation.samples or {}, now, unsampled, topology)
    present = [vendor.profile for vendor in facts.vendors]
    booked = {name for holding in (kubelet.holdings if kubelet else ()) for name in holding.ids}
    memory = health.record(remember_cards(memory, verified, health.samples, present, booked), situation.log)
    delivery = Delivery(
        config.allocation.delivery, kubelet.runtime if kubelet else None, situation.cdi_directory
    )
    others = OtherPlugins(config, now, dict(memory.rivals), situation.rivals_gone)
    due = idle.due_vendors(facts, config, policy, memory)
    serving = Serving(
        *(facts, config, policy, kubelet, topology, delivery, others, situation.dra),
        choice=situation.choice,
        wanted_for_test=idle.wanted_for_test(facts, situation.under_test, due),
    )
    vendors, unidentified = [], unidentified_cards(facts, memory)
    for vendor, each in zip(facts.vendors, verified, strict=True):
        if asked := layouts.asked_layout(vendor.name, config, situation.choice, memory):
            asked = replace(asked, can_check=layouts.can_check(vendor, each, facts, policy))
        each = judge_silence(facts, health.judge(memory, vendor, each), unidentified.get(vendor.name, []))
        if situation.samples is not None:
            each = judge_metrics(each, situation.samples.get(vendor.name), config, policy)
        each = layouts.judge_layout(vendor, each, asked, memory)
        vendors.append(_with_toolkit(situation, memory, policy, vendor, each))
    vendors = [
        judge_reload(layouts.explain_offers(each), memory) for each in serving.judge_all(memory, vendors)
    ]

    missing = missing_cards(facts, config, memory)
    context = Context(
        facts,
        config,
        policy,
        vendors,
        steps,
        topology,
        kubelet,
        memory,
        missing,
        situation.log,
        delivery,
        situation.profiles,
        situation.shutting_down,
        situation.choice,
        _links_up(health.samples),
        results.in_force(facts, topology, config, memory),
        vendor_notes=situation.vendor_notes,
        exporter_failures=situation.exporter_failures,
    )
    grace = Grace(config.labels, memory.boot, now)
    holds = shown_holds(facts, policy, memory, situation.wall)
    state, reported = _node_state(context, grace, holds, unidentified, serving.serve_named_devices(memory))
    node_health, troubles, kept = judge_node(context, state.vendors, state.diagnosis, grace)
    repair = judge_repair(context, state.holds, health.samples, grace)
    state = _with_labels(replace(state, health=node_health, troubles=troubles, repair=repair.verdict), config)
    # Remove retired vendors' CDI specs, and any copy that `accelnode cdi` made under the vendor's own kind.
    removed = {name + copy: None for name in retired for copy in ("", ".compat")}
    state = replace(state, checks_due=due, other_plugins=others.known, specs={**removed, **state.specs})
    times = [step.wake_at for step in steps if step.wake_at]
    times += [now + hold.until - situation.wall for hold in state.holds if hold.until]
    times += [*grace.deadlines(), *others.deadlines, *health.deadlines(memory)]
    changed = changes(memory.boot.reported, reported)
    new_findings, announced = announce(state, changed, memory.boot.announced, now)
    return Decision(
        state=state,
        memory=replace(memory, rivals=others.known).with_boot(
            labels=state.labels,
            setbacks=grace.since,
            reported=reported,
            announced=announced,
            troubles=kept,
            to_repair=repair.named,
            doubted=repair.doubted,
            unregistered=_registration_errors(state, kubelet) if kubelet else {},
        ),
        actions={
            v.name: possible_actions(v, _steps_of(v, steps), policy) for v in current.vendors if facts.live
        },
        changes=(*changed, *new_findings),
        rivals_gone=others.gone,
        wake_at=min((time for time in times if time > now), default=None),
    )


def _registration_errors(state: NodeState, kubelet: KubeletFacts) -> dict[str, str]:
    verdicts = (pair for vendor in state.vendors for pair in vendor.resources.items())
    names = (name for name, verdict in verdicts if verdict.because("not-registered"))
    return {name: error for name in names if (error := kubelet.registration_error(name))}


def _links_up(samples: Mapping[str, Sample]) -> dict[str, int]:
    cards = (pair for sample in samples.values() for pair in sample.devices.items())
    return {address: int(each.values["links_up"]) for address, each in cards if "links_up" in each.values}


def _steps_of(vendor: VendorFacts, steps: list[Step]) -> list[Step]:
    return [step for step in steps if step.vendor == vendor.name]


def _verify(
    situation: Situation, memory: Memory, policy: Policy, vendor: VendorFacts, steps: list[Step]
) -> VendorState:
    sample = (situation.samples or {}).get(vendor.name)
    state = judge_vendor(situation.facts, vendor, _steps_of(vendor, steps), policy, memory, sample)
    state = with_reader_failure(vendor, state)
    if situation.samples is None or not situation.facts.live:
        return state
    sampling = sample is None and not no_readings(vendor.name, situation.config, policy)
    return await_identity(vendor, state, memory, situation.config, sampling=sampling)


def _with_toolkit(
    situation: Situation, memory: Memory, policy: Policy, vendor: VendorFacts, state: VendorState
) -> VendorState:
    """Adds the CDI spec and the `container-toolkit` component.

    The spec stays through holds and faults while the driver is loaded, as running containers may restart.
    """
    driver = state.components["driver"]
    if vendor.loaded and not (
        installer_at_work(vendor, policy) or verify_library(vendor) or driver.state == "skipped"
    ):
        state = replace(state, cdi=cdi_spec(vendor, memory.cards))
    if situation.toolkit is None or vendor.profile.provides_rdma:
        return state
    unwanted = driver if driver.state == "skipped" else opted_out(vendor.name, "container-toolkit", policy)
    return replace(state, components={**state.components, "container-toolkit": unwanted or situation.toolkit})


def _node_state(
    context: Context,
    grace: Grace,
    holds: tuple[ShownHold, ...],
    unidentified: Mapping[str, Sequence[str]],
    named_rdma: VendorState | None,
) -> tuple[NodeState, dict[str, Verdict]]:
    """Returns the node state, and each component's verdict as reported, after the grace period."""
    facts, memory, kubelet, diagnosis = context.facts, context.memory, context.kubelet, diagnose_node(context)
    vendors = with_promises(context, diagnosis.paths)
    vendors = [with_verdicts(vendor, diagnosis) if vendor.claimable else vendor for vendor in vendors]
    vendors = [with_lost_ports(vendor, diagnosis.findings, facts, memory) for vendor in vendors]
    awaited = ("driver", "peermem") if context.config.labels.wait_for_peermem else ("driver",)
    parts = {f"{v.name}.{n}": part for v in vendors for n, part in v.components.items() if n in awaited}
    drivers = summarise(facts, parts)
    wanted = wanted_labels(facts, vendors, drivers, context.config, memory, context.policy)
    silent = {vendor.name for vendor in facts.vendors if is_unread(facts, vendor)}
    profiles = context.profiles or [vendor.profile for vendor in facts.vendors]
    away = vendors_away(facts, memory, (*context.missing, *unidentified))
    for profile in (each for each in profiles if each.name in away):
        for family, flags in lowered_flags(profile, context.config).items():
            wanted.setdefault(family, {}).update(flags)
    wanted = with_unread_labels(wanted, facts, memory, profiles, {*silent, *unidentified})
    raised = flags_at_shutdown(facts, vendors) if context.shutting_down else _reload_flags(context)
    if raised and context.shutting_down:
        for keys in wanted.values():
            keys.update(dict.fromkeys(keys.keys() & raised, "true"))
    labels = grace.labels(wanted, facts, vendors, raised, disproved_labels(diagnosis.paths))
    # Leave a vendor's spec untouched if the vendor is opted out or its driver has not been read.
    specs = {
        v.name: v.cdi for v in vendors if v.components["driver"].state != "skipped" and v.name not in silent
    }

    # A vendor whose last card is missing gets only a `health` component, which reports that.
    for name in sorted(context.missing.keys() - {vendor.name for vendor in vendors}):
        vendors.append(
            VendorState(name, None, (), {"health": summary(list(context.missing[name].values()))}, None)
        )
    for name in sorted(unidentified.keys() - {vendor.name for vendor in vendors}):
        vendors.append(judge_silence(facts, VendorState(name, None, (), {}, None), unidentified[name]))
    for name in away:
        driver = skipped(
            "vm-network", "its only function here is the VM's own network port, which is absent now"
        )
        vendors.append(VendorState(name, None, (), {"driver": driver}, None))
    vendors += [named_rdma] if named_rdma else []
    reported = grace.verdicts(
        {f"{v.name}.{name}": each for v in vendors for name, each in v.components.items()}
    )
    needed = {name: each for name, each in reported.items() if not name.endswith(_DISPENSABLE)}
    state = NodeState(
        facts=facts,
        vendors=tuple(vendors),
        steps=tuple(context.steps),
        labels=labels,
        drivers=drivers,
        condition=summarise(facts, needed),
        diagnosis=diagnosis,
        faults=memory.boot.faults,
        missing=context.missing,
        attributed=kubelet.missing_socket is None if kubelet and kubelet.present else None,
        specs={**specs, "claim": claim_spec(memory.claims, vendors)},
        holds=holds,
        policy=context.policy,
        cards=memory.cards,
        tokens=memory.tokens,
        node_group=context.choice.group,
        links=context.links,
    )
    return state, reported


def _with_labels(state: NodeState, config: Config) -> NodeState:
    """Adds the labels that bypass the grace period.

    Health has its own delay, and the node group and the layout's state only respond to the Node's labels.
    """
    own = {**state.labels[OWN_FAMILY], HEALTH: state.health, NODE_GROUP: state.node_group}
    own |= layouts.state_labels(state.vendors, config)
    return replace(
        state, labels={**state.labels, OWN_FAMILY: {k: v for k, v in own.items() if v is not None}}
    )


def _reload_flags(context: Context) -> set[str] | None:
    reload = context.memory.reload
    if reload is None or not reload.between("withdraw", "verify"):
        return None
    reloaded = (vendor for vendor in context.facts.vendors if vendor.name == reload.vendor)
    return {key for vendor in reloaded for key in wait_flags(context.facts, vendor, context.config)}
