"""Whether the hardware has a lasting fault, and what fixes it.

Cluster API and medik8s reboot or destroy a node for this, so every doubt counts as no fault.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from agent.decide.diagnosis.context import Context
from agent.decide.faults.ledger import Ledger
from agent.decide.grace import Grace
from agent.decide.intents import EVERY_VENDOR, is_opted_out
from agent.state import Sample, ShownHold, VendorState
from modules.reasons import as_reason
from modules.verdict import Verdict, failed, ready, waiting
from probes.fault_table import table_of
from probes.globs import matches
from probes.profile import Profile

_RESET, _REBOOT, _REPLACE = REASONS = "reset-required", "reboot-required", "replacement-required"
_BY_ACTION = {"reboot": _REBOOT, "inspect": _REPLACE}
_LATE_CARDS = 300.0  # a VM's cards can appear minutes after its boot


class _Fault(NamedTuple):
    vendor: str
    address: str
    reason: str
    message: str
    patience: float  # seconds to wait, in case the fault passes by itself
    lines: int = 0  # how often it has been logged or found
    seems_fixed: bool = False  # the vendor's library finds nothing, or has not been asked yet

    @property
    def key(self) -> str:
        return f"{self.address} {self.lines}"


class Repair(NamedTuple):
    verdict: Verdict
    named: frozenset[str]  # the cards in the verdict, which stay in it through a hold and a reload
    doubted: frozenset[str]  # keys of the faults that a reset or an unload may have logged


def judge_repair(
    context: Context, holds: Sequence[ShownHold], samples: Mapping[str, Sample], grace: Grace
) -> Repair:
    boot, reload = context.memory.boot, context.memory.reload
    if not context.facts.bus_readable:
        return Repair(waiting("unknown", "the PCI bus cannot be read"), boot.to_repair, boot.doubted)
    busy = {hold.vendor for hold in holds} | ({reload.vendor} if reload and reload.step != "turn" else set())
    busy |= {change.vendor} if (change := boot.relayout) and change.between("stop", "verify") else set()
    lasting, doubted = [], set()
    for fault in _faults(context, samples):
        interrupted = context.shutting_down or not busy.isdisjoint((fault.vendor, EVERY_VENDOR))
        # A reset or an unload can log the same lines as a fault, and the driver does not log resets. So a
        # line from such a time, or from before the agent's first scan, may be about a working card.
        if interrupted or fault.key in boot.doubted or fault.vendor not in boot.troubles:
            doubted.add(fault.key)
        in_doubt = interrupted or (fault.key in doubted and fault.seems_fixed)
        if fault.address in boot.to_repair or not (
            in_doubt or grace.holds(f"{fault.address} may recover", fault.patience)
        ):
            lasting.append(fault)
    verdict = ready("no-fault", "no card is known to have a lasting fault")
    if lasting:
        reason = max((fault.reason for fault in lasting), key=REASONS.index)
        verdict = failed(as_reason(reason), "; ".join(fault.message for fault in lasting), "")
    return Repair(verdict, frozenset(fault.address for fault in lasting), frozenset(doubted))


def _faults(context: Context, samples: Mapping[str, Sample]) -> Iterator[_Fault]:
    config, boot, grace = context.config, context.memory.boot, context.config.labels.grace_seconds
    if config.health.observe_only:
        return
    for vendor, state in context.in_use():
        for address in (str(each.device.address) for each in state.devices if each.healthy is False):
            active = Ledger(boot.faults.get(address, {}), vendor.profile, config).active
            if fatal := [each for each in active if each.severity == "fatal"]:
                yield _Fault(
                    *(vendor.name, address, _BY_ACTION.get(fatal[0].rule.action, _RESET)),
                    message=f"{address} has {fatal[0].code}",
                    patience=grace * all(_can_be_taken_back(vendor.profile, each.code) for each in fatal),
                    lines=sum(each.fault.count for each in fatal),
                    seems_fixed=_seems_fixed(state, samples.get(vendor.name), address),
                )
    if not context.missing:
        return
    skipped = {vendor.name for vendor in context.vendors} - {vendor.name for vendor, _ in context.in_use()}
    skipped |= {profile.name for profile in context.profiles if is_opted_out(profile, config, context.memory)}
    is_early = (context.facts.kernel.uptime or _LATE_CARDS) < _LATE_CARDS
    for name in sorted(context.missing.keys() - skipped):
        for address, verdict in context.missing[name].items():
            if address in boot.seen:
                yield _Fault(name, address, _REBOOT, verdict.message, grace)
            elif not is_early:
                yield _Fault(name, address, _REPLACE, verdict.message, grace)


def _seems_fixed(state: VendorState, sample: Sample | None, address: str) -> bool:
    if sample is None:
        return "metrics" in state.components and state.components["metrics"].state == "waiting"
    readings = sample.devices.get(address)
    return readings is not None and readings.is_all_clear


def _can_be_taken_back(profile: Profile, code: str) -> bool:
    """Whether a later kernel log line, such as a recovery message, can end this fault."""
    return any(matches(code, rule.ends.split()) for rules in table_of(profile).values() for rule in rules)
