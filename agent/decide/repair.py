"""Whether the hardware has a lasting fault, and what mends it.

Cluster API and medik8s reboot or destroy a node for this, so every doubt counts as no fault.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from agent.decide.diagnosis.case import Case
from agent.decide.faults.ledger import Ledger
from agent.decide.grace import Grace
from agent.decide.intents import EVERY_VENDOR, stands_down
from agent.state import ShownHold
from modules.verdict import Verdict, failed, ready, waiting
from probes.fault_table import table_of
from probes.profile import matches

_RESET, _REBOOT, _REPLACE = REASONS = "reset-required", "reboot-required", "replacement-required"
_BY_ACTION = {"reboot": _REBOOT, "inspect": _REPLACE}
_LATE_CARDS = 300.0  # a VM's cards can appear minutes after its boot


class _Fault(NamedTuple):
    vendor: str
    address: str
    reason: str
    message: str
    patience: float  # in case it passes by itself


def judge_repair(case: Case, holds: Sequence[ShownHold], grace: Grace) -> tuple[Verdict, frozenset[str]]:
    """Also returns the cards that the verdict names. These stay in it through a hold and a reload."""
    named = case.memory.boot.to_repair
    if not case.facts.bus_readable:
        return waiting("unknown", "the PCI bus cannot be read"), named
    # Resetting a card or replacing its driver can log the very lines that a fault does.
    reload = case.memory.reload
    excused = {hold.vendor for hold in holds} | (
        {reload.vendor} if reload and reload.step != "turn" else set()
    )

    def is_lasting(fault: _Fault) -> bool:
        if fault.address in named:
            return True
        if case.shutting_down or excused & {fault.vendor, EVERY_VENDOR}:
            return False
        return not grace.holds(f"{fault.address} may recover", fault.patience)

    faults = sorted(filter(is_lasting, _faults(case)), key=lambda fault: -REASONS.index(fault.reason))
    if not faults:
        return ready("no-fault", "no card has a lasting fault"), frozenset()
    message = "; ".join(fault.message for fault in faults)
    return failed(faults[0].reason, message, ""), frozenset(fault.address for fault in faults)


def _faults(case: Case) -> Iterator[_Fault]:
    config, boot, grace = case.config, case.memory.boot, case.config.labels.grace_seconds
    if config.health.observe_only or stands_down(case.memory):
        return
    for vendor, state in case.in_use():
        for address in (str(each.device.address) for each in state.devices if each.healthy is False):
            active = Ledger(boot.faults.get(address, {}), vendor.profile, config).active
            if fatal := [each for each in active if each.severity == "fatal"]:
                reason = _BY_ACTION.get(fatal[0].rule.action, _RESET)
                may_pass = all(_can_be_taken_back(vendor.name, each.code) for each in fatal)
                yield _Fault(vendor.name, address, reason, f"{address} has {fatal[0].code}", grace * may_pass)
    skipped = {vendor.name for vendor in case.vendors} - {vendor.name for vendor, _ in case.in_use()}
    is_early = (case.facts.kernel.uptime or _LATE_CARDS) < _LATE_CARDS
    for name in sorted(case.missing.keys() - skipped):
        for address, verdict in case.missing[name].items():
            if address in boot.seen:
                yield _Fault(name, address, _REBOOT, verdict.message, grace)
            elif not is_early:
                yield _Fault(name, address, _REPLACE, verdict.message, grace)


def _can_be_taken_back(vendor: str, code: str) -> bool:
    """By a later line of the kernel, such as that the card has recovered."""
    return any(matches(code, rule.ends.split()) for rules in table_of(vendor).values() for rule in rules)
