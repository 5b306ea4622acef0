"""Works out what a MIG layout would change and what prevents it, without changing anything."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType

from msgspec import Struct
from msgspec.structs import replace

from agent.allocation import hami
from agent.cluster.api import ApiError
from agent.cluster.pods import list_pods
from agent.concurrency.threads import in_thread
from agent.configuration.schema import ReloadOptions
from agent.decide.claims import claims_on
from agent.decide.layouts import partitionable, withheld
from agent.maintenance.assess import Subject, Users, irremovable, sort_users
from agent.maintenance.layout.worker import ask_cards
from agent.persistence.memory import KeptLayout
from modules.systemd import runs_systemd, systemctl
from probes.document import Document, DocumentError, Section
from probes.layouts import Layout, LayoutError, SurveyedCard
from probes.pci import PciAddress
from probes.processes import NAME_LENGTH, find_users
from probes.vendors import module_of


class CardPlan(Section, frozen=True):
    address: str
    now: str
    wanted: str | None = None  # None: the card does not change


class Plan(Section, frozen=True):
    vendor: str
    layout: str | None
    cards: tuple[CardPlan, ...] = ()
    pods: tuple[str, ...] = ()
    objections: tuple[str, ...] = ()
    names: tuple[str, ...] = ()  # the layouts available for these cards
    under_way: str | None = None  # the layout that is being applied right now


class Assessment(Struct, frozen=True):
    plan: Plan
    wanted: Mapping[str, Layout] = {}  # by address, for each card that the layout selects
    changing: tuple[str, ...] = ()
    unread: Mapping[str, str] = {}  # by address, why a card could not be read
    changes_mode: bool = False
    disturbs: bool = False  # a changing card is offered to the kubelet, or a pod has to move
    impossible: bool = False  # the name or the layout itself is wrong
    manager: str | None = None  # a message, if the vendor's own MIG manager is in charge


def vendor_module(vendor: str, name: str = "mig_config") -> ModuleType:
    module = module_of(vendor, name)
    assert module, "only a vendor that has it is asked for a layout"
    return module


async def assess(subject: Subject, name: str | None, options: ReloadOptions) -> Assessment:
    vendor, config = subject.vendor, subject.config
    plan, layouts = Plan(vendor.name, name), vendor_module(vendor.name)
    cards, unread = await _survey(subject)
    rows = {card.address: CardPlan(card.address, str(card.survey)) for card in cards}
    rows |= {address: CardPlan(address, f"unknown: {why}") for address, why in unread.items()}
    plan = replace(plan, cards=tuple(rows[address] for address in sorted(rows)))
    if name and (manager := await _manager(subject)):
        return Assessment(replace(plan, objections=(manager,)), manager=manager)
    try:
        path = config.vendor(vendor.name).mig_layouts.file
        file = layouts.read(await in_thread(partial(Document.read, Path(path)))) if path else {}
        plan = replace(plan, names=tuple(layouts.names(file, cards)))
        if name is None or not cards:
            return Assessment(plan, unread=unread)
        wanted = layouts.resolve(name, file, cards)
        changing = [card for card in cards if card.address in wanted]
        changing = [card for card in changing if not card.survey.holds(wanted[card.address])]
        _check_fit(subject, changing, wanted)
    except (DocumentError, LayoutError) as error:
        return Assessment(replace(plan, objections=(str(error),)), unread=unread, impossible=True)

    addresses = tuple(card.address for card in changing)
    in_service = set(addresses) - withheld(vendor, subject.memory)
    # Restoring the last layout, as after a reboot, evicts nobody: its pods are waiting for those devices.
    held = subject.memory.layouts.get(vendor.name, KeptLayout()).held
    restores = not in_service and all(held.get(address) == wanted[address] for address in addresses)
    users, objections = Users((), ()), list[str]()
    try:
        users = users if restores else await in_thread(partial(users_of, subject, addresses))
        objections += () if restores else irremovable(subject, users, options, addresses)
    except (ApiError, OSError) as error:
        objections.append(f"cannot find out what uses the GPUs: {error}")
    return Assessment(
        plan=replace(
            plan,
            cards=tuple(
                replace(row, wanted=str(wanted[row.address])) if row.address in addresses else row
                for row in plan.cards
            ),
            pods=tuple(map(str, users.pods)),
            objections=tuple(objections),
        ),
        wanted=wanted,
        changing=addresses,
        unread=unread,
        changes_mode=any(
            card.survey.layout and card.survey.layout.enabled != wanted[card.address].enabled
            for card in changing
        ),
        disturbs=bool(in_service or users.pods),
    )


def users_of(subject: Subject, addresses: Collection[str]) -> Users:
    """Finds the users of the cards at `addresses`. Does blocking I/O, and raises ApiError.

    A pod that cannot be traced to a card could be on any, so it is included.
    """
    vendor, devices = subject.vendor, subject.verdicts.devices
    cards = [card for card in vendor.cards if str(card.address) in addresses]
    nodes = [node for card in cards for some in (card.nodes, *card.partitions.values()) for node in some]
    monitors = {name[:NAME_LENGTH] for name in vendor.profile.check.daemons}
    units = {f"{name}.service" for name in vendor_module(vendor.name).SERVICES}
    processes = [p for p in find_users(subject.host, nodes) if p.name not in monitors and p.unit not in units]
    users = sort_users(subject, list_pods(subject.api, subject.node) if subject.api else [], processes)

    on_these = {o[:2] for each in devices if str(each.device.address) in addresses for o in each.owners}
    traced = {owner[:2] for each in devices for owner in each.owners}
    uids = {process.pod_uid for process in processes}
    claimed = {uid for claim in subject.memory.claims.values() for uid in claim.pods}
    uids.update(uid for claim in claims_on(vendor.name, addresses, subject.memory) for uid in claim.pods)
    pods = [
        pod
        for pod in users.pods
        if pod.cgroup_uid in uids
        or (pod.namespace, pod.name) in on_these
        or not ((pod.namespace, pod.name) in traced or pod.cgroup_uid in claimed)
    ]
    return replace(users, pods=pods)


async def _survey(subject: Subject) -> tuple[list[SurveyedCard], dict[str, str]]:
    """Reads the cards' layouts. Returns the cards that answered and, by address, why the others did not."""
    vendor, silent = subject.vendor, subject.state.facts.silent_cards
    cards = {str(card.address): card for card in partitionable(vendor)}
    asked = dict.fromkeys(address for address in cards if address not in silent)
    answers = await ask_cards(subject.host, vendor, asked, subject.config.metrics.timeout_seconds)
    # A card that is excluded or has left the bus keeps its index, so that no other card gets its layout.
    driven = (
        each for each in vendor.devices if each.role in ("accelerator", "display") and not each.reserved
    )
    known = {str(each.address) for each in driven} | subject.state.missing.get(vendor.name, {}).keys()
    order = sorted(known, key=lambda address: PciAddress.parse(address) or ())
    surveyed = [
        SurveyedCard(address, order.index(address), cards[address].function.modalias or "", answer.survey)
        for address, answer in answers.items()
        if answer.survey
    ]
    unread = {address: "it does not answer" for address in cards if address in silent}
    return surveyed, unread | {address: each.message for address, each in answers.items() if not each.survey}


def _check_fit(subject: Subject, cards: list[SurveyedCard], wanted: Mapping[str, Layout]) -> None:
    """Raises a LayoutError that names every card that cannot take its wanted layout."""
    name, misfits = subject.vendor.name, dict[str, list[str]]()
    for card in cards:
        try:
            if (
                wanted[card.address].enabled
                and subject.config.allocation.mode == "hami"
                and hami.divides(name)
            ):
                raise LayoutError("allocation.mode is hami, and HAMi divides it")
            vendor_module(name, "mig_placement").arrange(wanted[card.address], card.survey)
        except LayoutError as error:
            misfits.setdefault(str(error), []).append(card.address)
    if misfits:
        raise LayoutError("; ".join(f"{', '.join(some)}: {cause}" for cause, some in misfits.items()))


async def _manager(subject: Subject) -> str | None:
    host, layouts = subject.host, vendor_module(subject.vendor.name)
    program = layouts.MANAGER_PROGRAM
    if await in_thread(partial(host.runs, program)):
        return f"{layouts.MANAGER} runs on this host"
    if runs_systemd(host) and (await systemctl(host, "is-enabled", "--", program)).status == 0:
        return f"{layouts.MANAGER} sets the layout at each boot ({program}.service is enabled)"
    return None
