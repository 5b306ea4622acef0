"""The part of `accelnode check` that opens cards: withholds them from pods, tests them, stores results."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable, Sequence
from functools import partial

import msgspec
from msgspec.structs import replace

from agent.check.plan import Planner
from agent.check.run import Run
from agent.check.users import cards_in_use
from agent.cli import render
from agent.cli.control import NoAgentError, amend_memory, ask
from agent.configuration.expect import Expect
from agent.configuration.settings import Settings, SettingsError
from agent.daemon.once import scan_once
from agent.decide.acceptance import results
from agent.decide.acceptance.idle import reasons_to_skip
from agent.local.locks import AgentRunningError
from agent.local.under_test import only_check
from agent.persistence.memory import Check, Exercised
from agent.state import Scan
from probes.document import suggest
from probes.evidence import Evidence
from probes.facts import Device
from probes.pci import PciAddress

_SUBJECTS_AT_ONCE = 8  # a request to the agent is limited to 64 KiB


def check_cards(
    settings: Settings,
    names: Sequence[str],
    expect: Expect | None,
    rdma_device: str | None,
    deadline: float | None,
    *,
    quiet: bool,
) -> list[Check]:
    def progress(text: str) -> None:
        if not quiet:
            render.say(f"{time.strftime('%H:%M:%S')} {text}", err=True)

    if not settings.host.live or os.geteuid() != 0 or settings.run_dir is None:
        why = "only root can test a card" if settings.host.live else "a snapshot has no card to open"
        cards = _chosen(settings, scan_once(settings, opens_devices=False), names)
        return [Check(results.CONTEXT, address, "skipped", evidence=why) for address in cards]
    with only_check(settings.run_dir) as keep_from_pods:
        progress("looking for idle cards")
        scan, config = scan_once(settings, ask_kubelet=True), settings.config
        chosen = _chosen(settings, scan, names)
        reasons = cards_in_use(settings.host, scan.state.facts, settings.run_dir)
        reasons |= reasons_to_skip(scan.state, config, scan.memory, scan.kubelet)
        planner = Planner(settings.host, scan.state, config, expect or config.expect, reasons, rdma_device)
        keep_from_pods(planner.plan(chosen).addresses)
        # A pod may get a card until the agent has withdrawn it, so plan again after that.
        plan = replace(planner, reasons=reasons | _withhold(settings)).plan(chosen)
        keep_from_pods(plan.addresses)
        progress(f"testing {len(plan.cards)} of {len(chosen)} accelerators")
        checks = asyncio.run(Run(plan, deadline or config.check.timeout_seconds, progress).checks())
        _store(settings, scan, checks, progress)
    return sorted(checks, key=lambda each: (each.subject.partition(" ")[0] in chosen, each.subject))


def _chosen(settings: Settings, scan: Scan, names: Sequence[str]) -> list[str]:
    """The addresses of the accelerators that `names` selects, or of all accelerators if it is empty."""
    cards = [
        card for vendor in scan.state.facts.vendors for card in vendor.cards if card.role == "accelerator"
    ]
    vendors = [profile.name for profile in settings.profiles]
    for name in names:
        if name.lower() not in vendors and not any(_is_named(card, name) for card in cards):
            known = [*vendors, *(str(card.address) for card in cards)]
            raise SettingsError(
                f"{name!r} is neither a vendor nor an accelerator here; {suggest(name, known)}"
            )
    return [str(card.address) for card in cards if not names or any(_is_named(card, n) for n in names)]


def _is_named(card: Device, name: str) -> bool:
    known = card.vendor, (card.identity.uuid or card.vendor).lower()
    return name.lower() in known or PciAddress.parse(name) == card.address


def _withhold(settings: Settings) -> dict[str, str]:
    """Waits for the agent to withdraw the cards under test. Returns, by address, why to skip a card."""
    try:
        return msgspec.convert(ask(settings, "POST", "/withhold"), dict[str, str])
    except NoAgentError as error:
        try:
            amend_memory(settings, lambda memory: memory, error)  # taking the lock proves that no agent runs
        except AgentRunningError:
            raise OSError(f"{error}, so it might give a pod a card that is under test") from None
    return {}


def _store(settings: Settings, scan: Scan, checks: Sequence[Check], progress: Callable[[str], None]) -> None:
    facts, topology = scan.state.facts, scan.state.diagnosis.topology
    fresh = [
        (
            subject,
            Exercised(
                tuple(replace(each, evidence=Evidence.parse(each.evidence).headline) for each in own),
                *(round(time.time()), scan.memory.boot.id, results.driver_versions(facts, card)),
                address=str(card.address) if card else None,
                uuid=card.identity.uuid if card else None,
            ),
        )
        for subject, card in results.subjects_of(facts, topology, settings.config).items()
        if (own := [each for each in checks if each.subject == subject])
    ]
    progress("storing the results")
    for start in range(0, len(fresh), _SUBJECTS_AT_ONCE):
        some = dict(fresh[start : start + _SUBJECTS_AT_ONCE])
        try:
            try:
                ask(settings, "POST", "/check-results", results=msgspec.json.encode(some))
            except NoAgentError as error:
                amend_memory(settings, partial(results.store, fresh=some), error)
        except (OSError, AgentRunningError) as error:
            render.warn(f"the results may not be stored: {error}")
            return
